"""`jaxllm plan`, against figures that are worked out here from the models' shapes."""

import json
import re
import shlex
import sys
from collections import Counter
from subprocess import PIPE

import pytest

from jaxllm.config.gpus import GPUS
from tests.cluster.test_commands import TWO_HOSTS
from tests.runtime.test_gpu_programs import LLAMA_8B
from tests.server.harness import running
from tests.server.test_vllm_commands import NO_ADAPTER, SHARDED_ADAPTER
from tests.tiny_adapters import write_adapter

GIB = 2**30
WEIGHT_BYTES, TOKEN_BYTES = 2 * 8_030_261_248, 131_072


@pytest.fixture
def llama_8b(tmp_path):
    config = LLAMA_8B | {"num_hidden_layers": 32, "max_position_embeddings": 131072}
    (tmp_path / "config.json").write_text(json.dumps(config))
    return tmp_path


@pytest.fixture
def plan(jaxllm, llama_8b, monkeypatch):
    """As on a machine without the CUDA extra, which is also quick."""
    monkeypatch.setitem(sys.modules, "pallas_kernels.triton_launch", None)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # the command sets these for good
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    return lambda flags: jaxllm("plan", llama_8b, *shlex.split(flags))


def test_the_shares_add_up_and_the_cache_holds_the_tokens(plan):
    result = plan("--gpu H100 --max-model-len 8K --json")
    report = json.loads(result.out)
    assert (result.status, report["runs"], report["dtype"]) == (0, True, "bfloat16")
    shares = report["device_bytes"]
    total = shares.pop("total")
    assert shares["weights"] == WEIGHT_BYTES
    assert shares["kv_cache"] == report["kv_tokens"] * TOKEN_BYTES
    assert report["full_length_requests"] == report["kv_tokens"] // 8192
    in_cache = (report["kv_tokens"] - report["kv_tokens_beside_packed_weights"]) * TOKEN_BYTES
    assert 0.91 * total < sum(shares.values()) <= 0.92 * total
    # All but the embedding is read for each token, in 12 bits for 16.
    read = 0.75 * (WEIGHT_BYTES - 2 * 128256 * 4096)
    assert shares["packed_weights"] + in_cache == pytest.approx(read, rel=0.01)
    assert report["floor_seconds_per_token"]["decode"] == pytest.approx(read / 3.35e12, rel=0.01)
    multiplied = WEIGHT_BYTES - 2 * 4096 * (2 * 128256 + 3 * 14336)  # no tables, or last MLP
    least = multiplied / GPUS["h100"].flops_per_s
    assert report["floor_seconds_per_token"]["prefill"] == pytest.approx(least, rel=1e-3)
    assert not report["compiled"] and "Kernels were not checked" in report["notes"][0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "flags", "quantized", "bits", "others"),
    [
        ("gpt-oss-20b", "--gpu l4", 19.11e9, 4.25, 1.80e9),
        ("gpt-oss-120b", "--gpu h100", 114.66e9, 4.25, 2.13e9),
        ("qwen2.5-7b-awq", "--gpu a100-80gb", 6.525e9, 4.16, 1.09e9),
        ("qwen3-235b-a22b-nvfp4", "--gpu b200", 233.8e9, 4.5, 1.29e9),
    ],
)
def test_published_4_bit_models_compile_and_take_their_stored_size(
    jaxllm, configs, monkeypatch, model, flags, quantized, bits, others
):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # the command sets these for good
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    report = json.loads(jaxllm("plan", configs / model, *flags.split(), "--json").out)
    assert report["runs"] and report["compiled"]
    stored = quantized * bits / 8 + others * 2
    assert report["device_bytes"]["weights"] == pytest.approx(stored, rel=0.03)


def test_gguf_and_bitsandbytes_are_refused_with_what_to_use(plan):
    assert "not read bitsandbytes weights. Use a copy" in plan("--gpu l4 -q bitsandbytes").err
    assert "not read GGUF weights. Use a copy" in plan("--gpu l4 --load-format gguf").err


def test_the_text_labels_estimates_and_what_was_not_checked(plan):
    result = plan("--gpu l4 -tp 2 --enable-lora --max-model-len 8K --chat-template ./absent.jinja")
    assert result.status == 0
    assert re.search(r"Weights +7\.48 GiB", result.out)
    assert re.search(r"NCCL +0\.62 GiB +an estimate of the collectives. scratch", result.out)
    assert re.search(r"forward_lora_1\n +collectives +65 all-reduce\n", result.out)
    assert re.search(r"Not checked: .*--chat-template", result.out)


@pytest.mark.parametrize(
    ("flags", "reason", "remedy"),
    [
        ("--gpu l4", "one request of 131072", "--max-model-len"),
        ("--gpu l4 --dtype float32", "29.9 GiB for weights", "--tensor-parallel-size"),
        pytest.param(
            "--gpu l40s --enable-lora --max-loras 32 --max-lora-rank 256",
            "for adapters",
            "--max-loras",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_what_does_not_fit_is_refused_with_flags_that_do(plan, flags, reason, remedy):
    result = plan(f"{flags} --json")
    report = json.loads(result.out)
    assert (result.status, report["runs"]) == (1, False)
    assert reason in report["reason"] and reason in result.errors[0]
    assert any(remedy in suggestion for suggestion in report["suggestions"])
    for suggestion in report["suggestions"][:2]:
        assert suggestion in result.err
        assert plan(f"{flags} {suggestion}").status == 0


def test_fp8_is_suggested_last_and_is_counted_in_bytes(plan):
    flags = "--gpu l4 --max-model-len 40K --json"
    suggestions = json.loads(plan(flags).out)["suggestions"]
    assert suggestions[-2:] == ["--kv-cache-dtype fp8", "--quantization fp8"]
    report = json.loads(plan(f"{flags} {' '.join(suggestions[-2:])}").out)
    shares, tables = report["device_bytes"], 4 * 128256 * 4096
    assert shares["kv_cache"] == report["kv_tokens"] * TOKEN_BYTES // 2
    assert shares["weights"] == pytest.approx((WEIGHT_BYTES + tables) / 2, rel=1e-3)


def test_leaving_out_a_tower_is_suggested_where_that_would_fit(plan, llama_8b):
    text = json.loads((llama_8b / "config.json").read_text())
    config = {"model_type": "qwen3_vl", "text_config": text, "vision_config": {"depth": 27}}
    (llama_8b / "config.json").write_text(json.dumps(config))
    flags = "--gpu l4 --max-model-len 16K --json"
    assert "--language-model-only" in json.loads(plan(flags).out)["suggestions"]
    assert plan(f"{flags} --language-model-only").status == 0


def test_a_window_counts_only_for_what_it_can_see(plan, llama_8b):
    config = json.loads((llama_8b / "config.json").read_text())
    config |= {"model_type": "mistral", "sliding_window": 4096}
    (llama_8b / "config.json").write_text(json.dumps(config))
    report = json.loads(plan("--gpu l4 --json").out)
    assert report["kv_tokens"] < report["max_model_len"] == 131072
    assert report["device_bytes"]["kv_cache"] == report["kv_tokens"] * TOKEN_BYTES
    assert report["full_length_requests"] == report["kv_tokens"] // (4096 + 16)


@pytest.mark.slow
def test_scouts_default_length_is_refused_with_one_that_fits(jaxllm, plan, configs):
    command = ("plan", configs / "llama-4-scout", "--gpu", "h100", "-tp", "8", "--json")
    report = json.loads(jaxllm(*command).out)
    assert not report["runs"] and "one request of 10485760" in report["reason"]
    flag, length = report["suggestions"][0].split()
    assert flag == "--max-model-len" and int(length) > 2**20
    assert jaxllm(*command, flag, length).status == 0


def test_a_local_adapter_that_serve_would_refuse_is_refused(plan, tiny, tmp_path):
    adapter = write_adapter(tmp_path / "adapter", tiny(), r=40)
    result = plan(f"--gpu h100 --enable-lora --lora-modules a={adapter} b=absent/adapter --json")
    assert result.status == 1 and "--max-lora-rank 40" in json.loads(result.out)["reason"]


def test_an_unknown_gpu_lists_the_known_ones(plan):
    result = plan("--gpu v100")
    assert result.status == 2 and all(name in result.err for name in GPUS)


@pytest.mark.parametrize(
    ("command", "config", "gpu", "sums"),
    [
        pytest.param(SHARDED_ADAPTER, "llama-3.1-70b", "a100-40gb", 6 * 80 + 2, id="70b"),
        pytest.param(NO_ADAPTER, "llama-3.2-1b", "l4", 2 * 16 + 1, id="1b"),
    ],
)
@pytest.mark.slow
def test_vllms_commands_compile_at_full_size(configs, command, config, gpu, sums):
    pytest.importorskip("triton", reason="Triton is for Linux only")
    flags = [*shlex.split(command)[3:], "--gpu", gpu, "--json"]
    with running("plan", configs / config, *flags, stdout=PIPE) as process:
        report = json.loads(process.communicate()[0])
    assert process.returncode == 0 and report["compiled"]
    largest, rest = (report["programs"][name] for name in ("forward_lora_2048", "finish_lora_256"))
    assert Counter(largest["collectives"]) + Counter(rest["collectives"]) == {"all-reduce": sums}
    assert {"lora_shrink", "lora_expand", "paged_attention_tasks"} <= largest["kernels"].keys()
    for program in report["programs"].values():
        assert program["temporary_bytes"] <= report["device_bytes"]["working"]


@pytest.mark.slow
def test_both_mosaic_kernels_join_every_layer_of_a_large_step(llama_8b):
    pytest.importorskip("triton", reason="Triton is for Linux only")
    command = ("plan", llama_8b, "--gpu=h100", "-tp=2", "--json")
    with running(*command, stdout=PIPE) as process:
        report = json.loads(process.communicate()[0])
    assert process.returncode == 0 and report["compiled"]
    kernels = report["programs"]["forward_8192"]["kernels"]
    assert kernels["paged_attention_tasks"] == 32
    assert kernels["mosaic_gpu_v2"] == 32 + 31  # the last MLP is left to `finish`


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "flags", "encoder"),
    [
        ("gemma-3-1b", "", None),
        ("gemma-3-4b", "", "encode_1"),
        ("gemma-3-27b", "", "encode_1"),
        ("llama-4-scout", "-tp 8 --max-model-len 131072", "encode_16"),
    ],
)
def test_models_with_their_towers_compile_at_full_size(configs, config, flags, encoder):
    pytest.importorskip("triton", reason="Triton is for Linux only")
    arguments = (configs / config, *flags.split(), "--gpu", "h100", "--json")
    with running("plan", *arguments, stdout=PIPE) as process:
        report = json.loads(process.communicate()[0])
    assert process.returncode == 0 and report["compiled"]
    assert encoder is None or "tower_attention" in report["programs"][encoder]["kernels"]
    for program in report["programs"].values():
        assert program["temporary_bytes"] <= report["device_bytes"]["working"]


@pytest.mark.slow
def test_maverick_in_fp8_compiles_at_full_size(configs):
    pytest.importorskip("triton", reason="Triton is for Linux only")
    flags = (
        "--max_model_len 8192 --kv_cache_dtype fp8 --enable-expert-parallel "
        "--tensor-parallel-size 8 --trust-remote-code --gpu-memory-utilization 0.8 "
        "--disable-log-requests --gpu h100 --json"
    )
    folder = configs / "llama-4-maverick-fp8"
    with running("plan", folder, *flags.split(), stdout=PIPE) as process:
        report = json.loads(process.communicate()[0])
    assert process.returncode == 0 and report["compiled"]
    shares, expert = report["device_bytes"], 3 * 8192 * 5120
    assert 24 * 16 * expert < shares["weights"] < 24 * 16 * expert + 4 * GIB
    assert shares["kv_cache"] == report["kv_tokens"] * 48 * 2 * 128  # one head, in bytes
    # A token reads one of a device's 16 experts in every other layer, and no tower or embedding.
    attention, dense = 5120 * 128 * (5 + 1 + 1 + 5), 3 * 16384 * 5120 // 8
    router, head = 2 * 128 * 5120, 1.5 * 202048 * 5120 // 8  # the head is read in 12 bits
    assert shares["packed_weights"] == pytest.approx(head, rel=0.01)
    expected = 48 * attention + 24 * (dense + router + expert + expert // 8) + head
    read = report["floor_seconds_per_token"]["decode"] * GPUS["h100"].bytes_per_s
    assert read == pytest.approx(expected, rel=0.01)
    assert report["programs"]["forward_8192"]["collectives"] == {"all-reduce": 2 * 48}
    assert report["programs"]["finish_256"]["collectives"] == {"all-reduce": 1}
    for program in report["programs"].values():
        assert program["temporary_bytes"] <= shares["working"]


@pytest.mark.slow
def test_a_config_file_vllms_flags_and_the_automatic_length(plan, tmp_path):
    (tmp_path / "serve.yaml").write_text("max-model-len: auto\napi-key: hush\nswap-space: 4")
    result = plan(f"--gpu l4 --config {tmp_path}/serve.yaml --port 8001 -pp 1 --json")
    report = json.loads(result.out)
    assert 0.99 * report["kv_tokens"] < report["max_model_len"] <= report["kv_tokens"] < 131072
    assert "--port, --api-key" in report["notes"][-1] and "hush" not in result.out + result.err
    assert "shared equally" in json.loads(plan("--gpu l4 --nnodes 2 --json").out)["reason"]


def test_each_stage_holds_its_own_layers_and_as_many_tokens_as_the_fullest(plan):
    report = json.loads(plan("--gpu l4 -pp 4 --max-model-len 8K --json").out)
    assert [stage["first_layer"] for stage in report["stages"]] == [0, 7, 16, 25]
    shares = [stage["device_bytes"] for stage in report["stages"]]
    assert sum(each["weights"] for each in shares) == WEIGHT_BYTES
    layer = report["kv_tokens"] * TOKEN_BYTES // 32
    assert [each["kv_cache"] for each in shares] == [7 * layer, 9 * layer, 9 * layer, 7 * layer]
    assert report["device_bytes"] in shares[1:3]
    assert {"stage_0.forward_1", "stage_3.sample_1"} < report["programs"].keys()
    assert "stage_0.sample_1" not in report["programs"]


@pytest.mark.slow
def test_maverick_on_two_hosts_of_a100s_compiles_at_full_size(configs):
    pytest.importorskip("triton", reason="Triton is for Linux only")
    flags = shlex.split(TWO_HOSTS.partition("api_server")[2])
    flags[1] = configs / "llama-4-maverick-fp8"
    with running("plan", *flags, "--gpu", "a100-40gb", "--json", stdout=PIPE) as process:
        report = json.loads(process.communicate()[0])
    assert process.returncode == 0 and report["compiled"]
    assert [stage["first_layer"] for stage in report["stages"]] == [0, 24]
    experts = 12 * 128 * 3 * 8192 * 5120 // 8  # in FP8, though an A100 cannot multiply that
    for stage in report["stages"]:
        assert experts < stage["device_bytes"]["weights"] < experts + 3 * GIB
    programs = report["programs"]
    assert programs["stage_1.forward_1"]["collectives"] == {"all-reduce": 2 * 24}
    assert programs["handover_2048"]["collectives"] == {"collective-permute": 1}
    first, last = (stage["device_bytes"]["working"] for stage in report["stages"])
    for name, program in programs.items():
        working = {"stage_0": first, "stage_1": last}.get(name.partition(".")[0], min(first, last))
        assert program["temporary_bytes"] <= working, name


def test_offload_holds_its_size_in_tokens_and_its_buffers_come_out_of_the_cache(plan):
    flags = "--gpu H100 --max-model-len 8K -tp 2 --enforce-eager --hf-overrides.num_hidden_layers 2"
    without = json.loads(plan(f"{flags} --json").out)
    report = json.loads(plan(f"{flags} --json --kv-offloading-size 4").out)
    assert (report["offload_host_bytes"], without["offload_host_bytes"]) == (4 * GIB, 0)
    assert report["offloaded_kv_tokens"] == 4 * GIB // (TOKEN_BYTES // 16)
    assert without["device_bytes"]["kv_cache"] - report["device_bytes"]["kv_cache"] == GIB
    assert {"read_caches", "write_caches"} <= report["programs"].keys()
    assert "the host's free memory" in report["notes"][-1]
    text = plan(f"{flags} --kv-offloading-size 4 --kv-offloading-backend native").out
    assert "Offloaded to host memory: 4.00 GiB for 524,288 tokens" in text
