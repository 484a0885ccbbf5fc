"""Full-size programs compile for GPUs that are not here, and fit the memory kept for them."""

import json

import pytest

from jaxllm.config.gpus import GPUS
from jaxllm.parallel.sharding import bytes_per_device
from jaxllm.runtime.compile.inspection import CUBLAS, inspect
from jaxllm.runtime.compile.xla import xla_options
from jaxllm.runtime.planning.activations import activation_bytes
from pallas_kernels.triton_call import MAX_STATIC_SHARED_BYTES
from tests.gpu_targets import TARGETS, programs_for

pytest.importorskip("triton", reason="Triton is for Linux only")

LLAMA_8B = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "num_hidden_layers": 2,
}
ATTENTION = "paged_attention_tasks"
KERNELS = {
    "forward_1": {"page_table_write", "fused_linear", "rope_cache", ATTENTION},
    "forward_32": {"page_table_write", "fused_linear", "rope_cache", ATTENTION},
    "forward_8192": {CUBLAS, "rope_cache", ATTENTION},
    "finish_256": {CUBLAS},
    "sample_1": {"fused_linear", "sample_rows"},
    "sample_full_1024": {"sample_rows"},
    "score": {CUBLAS},
}
ON_HOPPER = KERNELS | {"forward_8192": {CUBLAS, "rope_cache", ATTENTION, "mosaic_gpu_v2"}}
SEGMENTED = {"lora_shrink", "lora_expand"}
LORA_KERNELS = {
    "forward_lora_1": {"fused_linear"},
    "forward_lora_32": {"fused_linear", *SEGMENTED},
    "forward_lora_8192": {CUBLAS, *SEGMENTED},
    "finish_lora_256": {CUBLAS, *SEGMENTED},
    "sample_lora_1": {"fused_linear"},
    "sample_lora_1024": SEGMENTED,
}


@pytest.fixture
def llama_8b(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_8B))
    return tmp_path


def compile_all(expected, folder, capability, **options):
    programs = programs_for(folder, capability, **options)
    for name, kernels in expected.items():
        found = inspect(programs.trace(name).lower().compile(xla_options(on_gpu=True)))
        names = {kernel.name for kernel in found.kernels}
        assert names >= kernels, name
        assert "lora" in name or not names & SEGMENTED
        assert max(kernel.shared_bytes for kernel in found.kernels) <= TARGETS[capability][1], name
        assert found.temporary_bytes <= activation_bytes(programs.layout, programs.capacity), name


@pytest.mark.parametrize(
    ("capability", "devices", "dtype"),
    [
        pytest.param(80, 8, "bfloat16", marks=pytest.mark.slow),
        pytest.param(89, 3, "float16", marks=pytest.mark.slow),
        (90, 1, "bfloat16"),
        pytest.param(100, 1, "bfloat16", marks=pytest.mark.slow),
        pytest.param(80, 1, "float16", marks=pytest.mark.slow),
        pytest.param(89, 1, "bfloat16", marks=pytest.mark.slow),
        pytest.param(89, 1, "float32", marks=pytest.mark.slow),
    ],
)
def test_every_kernel_compiles(llama_8b, capability, devices, dtype):
    expected = ON_HOPPER if capability == 90 else KERNELS
    compile_all(expected, llama_8b, capability, devices=devices, dtype=dtype, enable_lora=True)


@pytest.mark.slow
@pytest.mark.parametrize(("capability", "devices"), [(80, 8), (89, 3), (90, 1), (100, 1)])
def test_packed_weights_compile(llama_8b, capability, devices):
    names = {f"{kind}_{n}": {"packed_linear"} for kind in ("forward", "sample") for n in (1, 64)}
    names |= {f"forward_lora_{n}": {"packed_linear", *SEGMENTED} for n in (1, 32)}
    options = {"packed_weights": "on", "enable_lora": True, "devices": devices}
    compile_all(names | {"forward_96": {CUBLAS}}, llama_8b, capability, **options)


@pytest.mark.slow
@pytest.mark.parametrize(("capability", "devices"), [(80, 8), (89, 3), (90, 1)])
def test_batch_invariance_compiles_with_no_kernel_that_splits_a_sum(llama_8b, capability, devices):
    options = {"batch_invariant": True, "enable_lora": devices == 3, "devices": devices}
    programs = programs_for(llama_8b, capability, **options)
    assert all(each.invariant for [each] in programs.schedules.formats.values())
    bodies = [programs.body("forward", tokens, False) for tokens in (2, 8192)]
    for name in (*bodies, "sample_full_4", "score"):
        found = inspect(programs.trace(name).lower().compile(xla_options(on_gpu=True)))
        names = {kernel.name for kernel in found.kernels}
        assert names >= {"normalize", "grouped_matmul"}
        assert not names & {CUBLAS, "fused_linear"}
        assert max(kernel.shared_bytes for kernel in found.kernels) <= TARGETS[capability][1], name
        assert found.temporary_bytes <= activation_bytes(programs.layout, programs.capacity), name


@pytest.mark.parametrize(
    ("capability", "devices", "dtype", "rank", "fully_sharded"),
    [
        pytest.param(89, 3, "float16", 256, False, marks=pytest.mark.slow),
        (80, 8, "bfloat16", 8, True),
        pytest.param(89, 1, "float32", 1, False, marks=pytest.mark.slow),
        pytest.param(90, 1, "bfloat16", 16, False, marks=pytest.mark.slow),
        pytest.param(100, 2, "bfloat16", 64, True, marks=pytest.mark.slow),
    ],
)
def test_every_lora_kernel_compiles(llama_8b, capability, devices, dtype, rank, fully_sharded):
    lora = {"enable_lora": True, "max_lora_rank": rank, "fully_sharded_loras": fully_sharded}
    compile_all(
        LORA_KERNELS, llama_8b, capability, devices=devices, dtype=dtype, max_loras=8, **lora
    )


def test_a_full_gpu_does_not_make_xla_repeat_kernels(llama_8b):
    programs = programs_for(llama_8b, 90, enable_lora=True, num_gpu_blocks_override=550_000)
    assert bytes_per_device(programs.state) > 0.8 * GPUS["h100"].memory_bytes
    compiled = programs.trace("forward_lora_1").lower().compile(xla_options(on_gpu=True))
    assert ".remat" not in compiled.as_text()


@pytest.mark.slow
@pytest.mark.parametrize("model", ["llama-3.2-1b", "mistral-7b-v0.3", "qwen2.5-7b", "qwen3-0.6b"])
def test_real_configs_compile(configs, model):
    compile_all(ON_HOPPER, configs / model, 90)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "capability", "options"),
    [
        ("qwen3-30b-a3b-fp8", 90, {"enable_lora": True}),
        ("qwen3-30b-a3b", 89, {"devices": 2, "enable_expert_parallel": True}),
        # Four groups share one array of 4 GiB, so a copy of it would show.
        ("llama-4-scout", 80, {"max_model_len": 32768, "num_gpu_blocks_override": 65536}),
    ],
)
def test_experts_fit_their_working_memory(configs, model, capability, options):
    layers = {"num_hidden_layers": 4}
    overrides = {"text_config": layers} if "llama" in model else layers
    name = "forward_lora_8192" if "enable_lora" in options else "forward_8192"
    options = options | {"hf_overrides": overrides, "max_num_seqs": 16}  # or the head needs more
    compile_all({name: {"choose_experts"}}, configs / model, capability, **options)


def test_kernels_compile_when_triton_has_a_newer_assembler_than_xla(tmp_path, monkeypatch):
    monkeypatch.setattr("triton.backends.nvidia.compiler.ptx_get_version", lambda _: 999)
    config = LLAMA_8B | {"hidden_size": 1024, "vocab_size": 2048}  # kernels that are not cached
    (tmp_path / "config.json").write_text(json.dumps(config))
    compile_all({"sample_1": KERNELS["sample_1"]}, tmp_path, 90)


def test_a_profile_has_a_scope_for_each_layer_though_the_block_is_traced_once(llama_8b):
    text = programs_for(llama_8b, 90).trace("forward_1").lower().as_text(debug_info=True)
    assert "layer_0/jit(mix)" in text and "layer_1/jit(feed_forward)" in text
    assert text.count("func.func private @mix") == 1


OLMO_7B = LLAMA_8B | {"model_type": "olmo3", "num_key_value_heads": 32, "intermediate_size": 11008}
PHI_3_MINI = {"hidden_size": 3072, "num_attention_heads": 32, "num_key_value_heads": 32}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "changes", "options"),
    [
        ("phi-4", {}, {"devices": 3, "enable_lora": True, "quantization": "fp8"}),
        ("phi-4", PHI_3_MINI | {"partial_rotary_factor": 0.75}, {}),  # heads of 96
        ("llama-3.1-8b", OLMO_7B, {"devices": 2}),
        ("glm-4.5-air", {"n_group": 4, "topk_group": 2}, {"devices": 4, "quantization": "fp8"}),
        ("smollm3-3b", {"no_rope_layers": [1, 0]}, {}),
    ],
    ids=["phi-4", "phi-3-mini", "olmo", "glm", "smollm3"],
)
def test_other_families_compile_at_real_widths(configs, name, changes, options):
    kind = "forward_lora" if options.get("enable_lora") else "forward"
    expected = {f"{kind}_{tokens}": {"rope_cache", ATTENTION} for tokens in (1, 32, 8192)}
    overrides = changes | {"num_hidden_layers": 2}
    compile_all(expected, configs / name, 90, hf_overrides=overrides, max_model_len=8192, **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "capability", "options"),
    [
        ("gemma-4-31b", 80, {"devices": 3}),
        ("gemma-4-e4b", 89, {"enable_lora": True, "kv_cache_dtype": "fp8"}),
        ("gemma-4-26b-a4b", 90, {}),
        ("gemma-4-26b-a4b", 100, {"devices": 2, "quantization": "fp8"}),
    ],
    ids=str,
)
def test_heads_that_differ_compile_with_no_copy_of_the_cache(configs, name, capability, options):
    kind = "forward_lora" if options.get("enable_lora") else "forward"
    expected = {f"{kind}_{tokens}": {"rope_cache", ATTENTION} for tokens in (1, 8192)}
    pairs = 2 if "e4b" in name else 1  # its second pair reads the first's keys and values
    text = {"num_hidden_layers": 2 * pairs, "num_kv_shared_layers": 2 * pairs - 2}
    text["layer_types"] = ["sliding_attention", "full_attention"] * pairs
    options = options | {"max_model_len": 8192, "num_gpu_blocks_override": 200_000}
    compile_all(expected, configs / name, capability, hf_overrides={"text_config": text}, **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "capability", "options"),
    [
        ("qwen3.5-9b", 80, {"devices": 3, "enable_lora": True}),
        ("qwen3-next-80b-a3b", 89, {"devices": 2, "quantization": "fp8"}),
        ("qwen3.5-9b", 90, {}),
        ("qwen3-next-80b-a3b", 100, {"enable_lora": True, "kv_cache_dtype": "fp8"}),
    ],
    ids=str,
)
def test_recurrent_layers_compile_at_real_widths(configs, name, capability, options):
    kind = "forward_lora" if options.get("enable_lora") else "forward"
    expected = {f"{kind}_{tokens}": {ATTENTION, "delta_rule_token"} for tokens in (1, 32, 8192)}
    expected[f"{kind}_8192"] |= {"delta_rule_blocks", "delta_rule_runs"}
    text = {"num_hidden_layers": 2, "full_attention_interval": 2}
    limits = {"hf_overrides": text if "next" in name else {"text_config": text}}
    compile_all(expected, configs / name, capability, max_model_len=8192, **limits, **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("capability", "options"),
    [
        (80, {"devices": 3, "enable_lora": True}),
        (89, {"devices": 2, "enable_expert_parallel": True, "kv_cache_dtype": "fp8"}),
        (90, {}),
        (90, {"quantization": "fp8", "kv_cache_dtype": "fp8"}),
        (100, {"devices": 8, "quantization": "fp8"}),
    ],
    ids=str,
)
def test_sinks_and_biased_experts_compile_at_real_widths(configs, capability, options):
    kind = "forward_lora" if options.get("enable_lora") else "forward"
    products = {1: "matrix_vector", 32: "grouped_matmul", 8192: "grouped_matmul"}
    expected = {f"{kind}_{tokens}": {ATTENTION, product} for tokens, product in products.items()}
    expected[f"{kind}_8192"] |= {"mosaic_gpu_v2"} if capability == 90 else set()
    limits = {"hf_overrides": {"num_hidden_layers": 2}, "max_model_len": 8192}
    compile_all(expected, configs / "gpt-oss-20b-bf16", capability, **limits, **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "settings", "capability", "options"),
    [
        ("llama-3.1-70b", {}, 90, {"max_num_batched_tokens": 1024}),
        ("llama-3.1-70b", {"desc_act": True}, 80, {"devices": 8, "enable_lora": True}),
        ("mixtral-8x7b", {"desc_act": True, "dynamic": {".*w3": {"bits": 8}}}, 89, {"devices": 3}),
        ("qwen3-30b-a3b", {"sym": False, "group_size": -1}, 100, {"devices": 5}),
    ],
    ids=str,
)
def test_gptq_compiles_and_fits_at_real_widths(configs, model, settings, capability, options):
    """With a small vocabulary, the room for logits hides nothing."""
    gptq = {"quant_method": "gptq", "bits": 4, "group_size": 128} | settings
    overrides = {"num_hidden_layers": 2, "vocab_size": 1024, "quantization_config": gptq}
    kind = "forward_lora" if options.get("enable_lora") else "forward"
    sizes = (1, 32, options.get("max_num_batched_tokens", 8192))
    expected = {f"{kind}_{tokens}": {ATTENTION} for tokens in sizes}
    limits = {"hf_overrides": overrides, "max_model_len": 8192, "max_num_seqs": 32}
    compile_all(expected, configs / model, capability, **limits, **options)


def test_a_kernel_with_dynamic_shared_memory_survives_llvms_optimizations(llama_8b):
    """They drop a declaration that only our assembly uses, and the quick tests turn them off."""
    options = xla_options(on_gpu=True) | {"xla_backend_optimization_level": 3}
    found = inspect(programs_for(llama_8b, 90).trace("sample_16").lower().compile(options))
    assert max(kernel.shared_bytes for kernel in found.kernels) > MAX_STATIC_SHARED_BYTES


NANO, SUPER = "nemotron-3-nano-30b-a3b", "nemotron-3-super-120b-a12b"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "algorithm", "capability", "options"),
    [
        (NANO, None, 90, {}),
        (NANO, "FP8", 89, {"devices": 2, "enable_lora": True, "kv_cache_dtype": "fp8"}),
        (NANO, "NVFP4", 100, {}),
        (SUPER, "NVFP4", 90, {"devices": 4}),
        (SUPER, None, 90, {"devices": 8, "enable_expert_parallel": True}),
        ("granite-4.0-h-tiny", None, 80, {"devices": 3, "enable_lora": True}),
    ],
    ids=str,
)
def test_mamba_hybrids_compile_at_real_widths(configs, name, algorithm, capability, options):
    kind = "forward_lora" if options.get("enable_lora") else "forward"
    expected = {f"{kind}_{tokens}": {ATTENTION, "mamba_token"} for tokens in (1, 32, 8192)}
    expected[f"{kind}_8192"] |= {"mamba_blocks", "mamba_runs"}
    changes = {"hybrid_override_pattern": "ME*M"}
    if name not in (NANO, SUPER):
        changes = {"num_hidden_layers": 2, "layer_types": ["mamba", "attention"]}
    if algorithm:
        changes["quantization_config"] = {"quant_method": "modelopt", "quant_algo": algorithm}
    limits = {"hf_overrides": changes, "max_model_len": 8192}
    compile_all(expected, configs / name, capability, **limits, **options)


@pytest.mark.slow
def test_processed_logprobs_fit_the_memory_kept_for_the_head(llama_8b):
    expected = {"sample_full_1024": {"sample_rows"}}
    compile_all(expected, llama_8b, 90, logprobs_mode="processed_logprobs")


@pytest.mark.slow
@pytest.mark.parametrize("devices", [1, 4])
def test_steps_that_return_routed_experts_compile_and_fit(configs, devices):
    expected = {name: {"choose_experts"} for name in ("forward_1", "forward_8192")}
    options = {"devices": devices, "enable_expert_parallel": devices > 1, "max_num_seqs": 16}
    options |= {"hf_overrides": {"num_hidden_layers": 2}, "enable_return_routed_experts": True}
    compile_all(expected, configs / "qwen3-30b-a3b", 90, **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "devices", "branches"),
    [("glm-4.7-flash", 1, True), ("glm-4.7-flash", 2, False), ("qwen3-30b-a3b", 1, False)],
)
def test_a_decodes_graph_branches_only_around_a_shared_expert_on_one_gpu(
    configs, tmp_path, model, devices, branches
):
    programs = programs_for(configs / model, 90, devices, hf_overrides={"num_hidden_layers": 2})
    options = xla_options(on_gpu=True) | {"xla_dump_to": str(tmp_path)}
    programs.trace("forward_1").lower().compile(options)
    (used,), (thunks,) = (tmp_path.glob(end) for end in ("*debug_options", "*thunk_passes.txt"))
    assert ("CONCURRENT" in used.read_text()) == branches
    assert devices > 1 or "kAsyncStart" not in thunks.read_text()
