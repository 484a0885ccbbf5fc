"""A real server that drafts, as its dashboards see it."""

import pytest

from tests.server.calls import metric
from tests.server.harness import assert_matches, scored, serving
from tests.tiny_models import reference_model


@pytest.mark.slow
def test_a_model_accepts_all_its_own_drafts_and_the_metrics_have_vllms_names(tiny, tmp_path):
    drafting = f"-sc.model={tiny()}", "-sc.num_speculative_tokens=3"
    prompt = [5, 6, 7, 8]
    with serving(tmp_path, tiny(), "--max-model-len=64", *drafting) as server:
        server.ready()
        answer = server.stub.Generate(scored(prompt, 24))
        drafts, drafted, accepted = (
            metric(server, f"vllm:spec_decode_num_{name}_total")
            for name in ("drafts", "draft_tokens", "accepted_tokens")
        )
    assert 0 < drafts < drafted <= 3 * drafts
    assert accepted == drafted
    assert_matches(prompt, answer, reference_model(tiny()))
