"""A pooler's programs compile at real widths for GPUs that are not here, and `plan` takes them."""

import json

import jax.numpy as jnp
import pytest

from jaxllm.cli import main
from jaxllm.layers.encoder import PADDING_SEGMENT, text_bounds
from jaxllm.runtime.compile.inspection import CUBLAS
from tests.configs.poolers import write_all
from tests.runtime.test_gpu_programs import ATTENTION, compile_all

PACKED = "packed_tower_attention"
TWO_LAYERS = {"hf_overrides": {"num_hidden_layers": 2}}
ENCODER = {"forward_16": {PACKED, "fused_linear"}, "forward_8192": {PACKED, CUBLAS}}
MEAN = {"pooler_config": {"pooling_type": "MEAN"}}


@pytest.fixture(scope="module")
def poolers(tmp_path_factory):
    return write_all(tmp_path_factory.mktemp("poolers"))


def test_each_token_is_bounded_by_its_text_and_padding_by_short_runs():
    end = 2 * PADDING_SEGMENT
    bounds = text_bounds(jnp.array([0, 0, 1, 2, *[-1] * (end - 4)])).tolist()
    texts = [[0, 1], *[[1, 4]] * 3]
    padding = [[4, PADDING_SEGMENT]] * (PADDING_SEGMENT - 4)
    assert bounds == texts + padding + [[PADDING_SEGMENT, end]] * PADDING_SEGMENT


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "capability", "options"),
    [
        ("bert-base", 90, MEAN),
        ("bert-base", 89, MEAN | {"dtype": "float32"}),
        ("bge-reranker-v2-m3", 80, {"devices": 3, "dtype": "float16"}),
        ("bge-reranker-v2-m3", 100, {}),
    ],
)
def test_an_encoder_compiles(poolers, name, capability, options):
    expected = ENCODER | {"pool_1024": {CUBLAS}}
    compile_all(expected, poolers / name, capability, **TWO_LAYERS, **options)


@pytest.mark.slow
def test_a_decoder_that_embeds_compiles(poolers):
    expected = {"forward_8192": {ATTENTION, CUBLAS}, "finish_256": {CUBLAS}, "pool_1": set()}
    compile_all(expected, poolers / "qwen3-embedding-0.6b", 90, runner="pooling", **TWO_LAYERS)


@pytest.mark.slow
def test_plan_gives_an_encoder_no_cache_and_steps_that_hold_its_longest_text(poolers, capsys):
    command = ["plan", str(poolers / "bge-reranker-v2-m3"), "--gpu=l4", "--json"]
    command += ["--hf-overrides", json.dumps(TWO_LAYERS["hf_overrides"])]
    assert main(command) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["kv_tokens"], report["max_model_len"]) == (0, 8192)
    assert {"forward_8192", "pool_256"} <= report["programs"].keys()
    assert main([*command, "--max-num-batched-tokens=512"]) != 0
    assert "in one step" in "".join(capsys.readouterr())
