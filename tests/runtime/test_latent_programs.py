"""Models with latent attention compile for GPUs, and the largest fit those that people rent."""

import json
import sys

import pytest

from jaxllm.cli import main
from tests.runtime.test_gpu_programs import ATTENTION, compile_all

pytestmark = pytest.mark.slow

ABSORBED = {"store_latent", "absorb_queries", "absorbed_attention_tasks", "project_results"}
EXPANDED = {"expand_pages", ATTENTION}
INDEXER = {"store_index_key", "score_keys", "select_keys"}
INT4 = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True, "desc_act": True}


@pytest.mark.parametrize(
    ("name", "capability", "options", "changes"),
    [
        ("glm-4.7-flash", 90, {"enable_lora": True}, {}),
        ("deepseek-v2-lite", 89, {"kv_cache_dtype": "fp8"}, {"quantization_config": INT4}),
        ("deepseek-r1", 80, {"devices": 8}, {}),
        ("deepseek-v3.2", 90, {"devices": 8, "kv_cache_dtype": "fp8"}, {}),
        ("glm-5", 100, {"devices": 3, "enable_lora": True, "fully_sharded_loras": True}, {}),
    ],
)
def test_two_layers_compile_and_fit_their_working_memory(
    configs, name, capability, options, changes
):
    overrides = {"num_hidden_layers": 2, "first_k_dense_replace": 1} | changes
    kernels = ABSORBED | (INDEXER if name in ("deepseek-v3.2", "glm-5") else set())
    body = "forward_lora" if "enable_lora" in options else "forward"
    expected = {f"{body}_1": kernels, f"{body}_8192": kernels | EXPANDED}
    # One array of the cache is then larger than that memory's slack, so a copy of it would show.
    options = options | {"max_num_seqs": 16, "num_gpu_blocks_override": 200_000}
    compile_all(expected, configs / name, capability, hf_overrides=overrides, **options)


@pytest.mark.parametrize(
    ("name", "flags", "parameters"),
    [
        ("deepseek-r1", "--gpu h200 -tp 8", 671e9),
        ("deepseek-r1", "--gpu h100 -tp 8 -pp 2", 671e9),
        ("kimi-k2", "--gpu h200 -tp 16", 1026e9),
    ],
)
def test_the_largest_models_fit_with_two_collectives_a_layer(
    configs, capsys, monkeypatch, name, flags, parameters
):
    monkeypatch.setitem(sys.modules, "pallas_kernels.triton_launch", None)  # so nothing compiles
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # the command sets these for good
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    assert main(["plan", str(configs / name), *flags.split(), "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["full_length_requests"] >= 1
    devices = int(flags.split()[3])
    weights = devices * sum(stage["device_bytes"]["weights"] for stage in report["stages"])
    assert parameters < weights < 1.04 * parameters  # each device has the first projections whole
    steps = [each for key, each in report["programs"].items() if key.endswith("forward_1")]
    assert sum(step["collectives"]["all-reduce"] for step in steps) == 1 + 2 * 61
