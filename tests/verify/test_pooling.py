"""`check` agrees with sound poolers and encoders, and finds a fault in each."""

import pytest

from jaxllm.config.pooling import Pooler
from jaxllm.layers import encoder
from tests.tiny_poolers import write
from tests.verify.test_agreement import BF16, DUMMY, assert_agrees

pytestmark = pytest.mark.slow

MEAN = '--pooler-config={"pooling_type":"MEAN"}'
YES_OR_NO = '--hf-overrides={"classifier_from_token":["no","yes"],"method":"from_2_way_softmax"}'
LIMITS = ["--max-num-seqs=4"]


@pytest.mark.parametrize(
    ("family", "head", "flags"),
    [
        ("Bert", "Model", f"{BF16} {MEAN} -tp=2"),
        ("XLMRoberta", "ForSequenceClassification", "-pp=2"),
        ("Bert", "ForSequenceClassification", f"{BF16} {DUMMY} --quantization=fp8"),
        ("Bert", "Model", f"{MEAN} --quantization=fp8"),
        ("Qwen3", "Model", BF16),
        ("Qwen3", "ForCausalLM", f"{BF16} --convert=classify {YES_OR_NO}"),
    ],
)
def test_sound_poolers_agree(check, tmp_path, family, head, flags):
    write(tmp_path, family, head)
    assert_agrees(check(tmp_path, *flags.split(), limits=LIMITS))


def test_a_mean_that_leaves_out_a_token_departs_at_the_head(check, tmp_path, monkeypatch):
    write(tmp_path, "Bert")
    monkeypatch.setattr(Pooler, "span", lambda _, length, skipped: range(1, length))
    assert check(tmp_path, MEAN, limits=LIMITS).departure["part"] == "head"


def test_texts_that_see_each_other_depart_at_the_first_layer(check, tmp_path, monkeypatch):
    write(tmp_path, "Bert", layer_norm_eps=1e-7)  # so that no other test's programs are found
    bounds = encoder.text_bounds
    monkeypatch.setattr(encoder, "text_bounds", lambda at: bounds(at).at[:, 0].set(0))
    departure = check(tmp_path, limits=LIMITS).departure
    assert (departure["part"], departure["layer"]) == ("layer", 0)
