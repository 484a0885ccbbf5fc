"""A real server with KV offload, as its clients and its dashboards see it."""

import pytest

from tests.matching import random_prompt
from tests.server.calls import metric
from tests.server.harness import assert_matches, scored, serving, wait_for
from tests.tiny_models import reference_model

PAGE_BYTES = 2 * 2 * 2 * 16 * 24 * 4  # layers, heads, keys and values, tokens, head size, float32


@pytest.mark.slow
def test_a_prompt_comes_back_from_host_memory_and_the_metrics_have_vllms_names(tiny, tmp_path):
    flags = "--kv-offloading-size=0.01", "--max-model-len=64", "--num-gpu-blocks-override=4"
    prompts = [random_prompt(50, seed)["prompt_token_ids"] for seed in (0, 1, 0, 0)]
    with serving(tmp_path, tiny(), *flags) as server:
        server.ready()
        started = server.log
        answers = [server.stub.Generate(scored(prompt, 4)) for prompt in prompts]
        wait_for(lambda: metric(server, "vllm:kv_offload_store_bytes_total") == 6 * PAGE_BYTES)
        expected = {
            "prefix_cache_queries_total": 200,
            "prefix_cache_hits_total": 48,
            "external_prefix_cache_queries_total": 152,
            "external_prefix_cache_hits_total": 48,
            "kv_offload_load_bytes_total": 3 * PAGE_BYTES,
            "kv_offload_load_size_count": 1,
        }
        assert {name: metric(server, f"vllm:{name}") for name in expected} == expected
        assert metric(server, "vllm:kv_offload_load_time_total") > 0
        assert "goes to host memory: 0.01 GiB" in started
        assert "Compiling" not in server.log.removeprefix(started)
    assert [answer.usage.cached_tokens for answer in answers] == [0, 0, 48, 48]
    assert_matches(prompts[2], answers[2], reference_model(tiny()))
