"""Latent attention, dense and sparse. test_family_features.py has what all families share."""

import json
import shutil

import numpy as np
import pytest

from jaxllm import LLM, LoRARequest, SamplingParams
from jaxllm.config.gpus import GPUS
from jaxllm.config.latent import LatentAttention
from jaxllm.layers.kv_cache import abstract_cache
from jaxllm.models.decoder import Model
from jaxllm.parallel.sharding import bytes_per_device
from jaxllm.runtime.compile.programs import Programs
from jaxllm.runtime.compile.xla import compile_program, xla_options
from jaxllm.runtime.devices.absent import abstract_layout, target_of
from jaxllm.runtime.planning.activations import activation_bytes
from jaxllm.types.errors import ConfigError
from jaxllm.types.step import Capacity
from tests.layouts import config_of, layout_of
from tests.matching import TOLERANCE, assert_matches, random_prompt, scored
from tests.models.test_family_features import LIMITS, needs_devices, one_bucket  # noqa: F401
from tests.tiny_adapters import adapt
from tests.tiny_models import reference_model

slow = pytest.mark.slow
SPARSE = ["deepseek_v32", "glm_moe_dsa"]
FAMILIES = ["deepseek_v2", "deepseek_v3", "kimi_k25", "glm4_moe_lite", *SPARSE]
WHOLE_EXPERTS = {"enable_expert_parallel": True}
ATTENTION = r".*self_attn\.(.*proj.*|indexer\.w.*)"


@slow
@pytest.mark.parametrize("family", FAMILIES)
def test_chunked_and_preempted_batches_match_transformers(tiny, family, monkeypatch):
    """The longest context is twenty times the sparse models' top-k."""
    from jaxllm.engine.scheduler import Scheduler

    preempted, preempt = [], Scheduler._preempt
    monkeypatch.setattr(Scheduler, "_preempt", lambda *both: preempted.append(preempt(*both)))
    limits = LIMITS | {"max_num_seqs": 4, "num_gpu_blocks_override": 16, "max_model_len": 256}
    prompts = [random_prompt(length) for length in (1, 70, 33, 17, 190, 16)]
    with LLM(tiny(family), **limits) as llm:
        outputs = llm.generate(prompts, scored(40))
    assert preempted
    for output in outputs:
        assert_matches(output, reference_model(tiny(family)))


@slow
@pytest.mark.parametrize("family", SPARSE)
def test_the_indexers_choice_changes_the_answer_only_beyond_top_k(tiny, family):
    def logprobs(**overrides):
        with LLM(tiny(family), hf_overrides=overrides, **LIMITS) as llm:
            [output] = llm.generate(random_prompt(45), SamplingParams(prompt_logprobs=0))
        return np.array([next(iter(row.values())).logprob for row in output.prompt_logprobs[1:]])

    differences = np.abs(logprobs() - logprobs(index_topk=64))
    assert differences[:11].max() < TOLERANCE < np.median(differences[11:]) / 10


@slow
@needs_devices
@pytest.mark.parametrize("fully_sharded", [False, True])
def test_adapters_on_the_absorbed_weight_and_the_indexer_match_peft(tiny, tmp_path, fully_sharded):
    folder, models = tiny("deepseek_v32"), []
    for seed, targets in enumerate([ATTENTION, ["kv_b_proj"]]):
        settings = {"seed": seed, "r": 5 + seed, "target_modules": targets}
        models.append(adapt(reference_model(folder), tmp_path / str(seed), **settings))
    requests = [LoRARequest(str(seed), seed + 1, str(tmp_path / str(seed))) for seed in (0, 1)]
    options = LIMITS | {"max_num_seqs": 3, "max_loras": 2, "fully_sharded_loras": fully_sharded}
    with LLM(folder, enable_lora=True, tensor_parallel_size=3, **options) as llm:
        outputs = llm.generate([random_prompt(45)] * 3, scored(8), lora_request=[*requests, None])
    for output, model in zip(outputs, [*models, reference_model(folder)], strict=True):
        assert_matches(output, model)
    assert len({tuple(output.outputs[0].token_ids) for output in outputs}) == 3


@slow
@needs_devices
@pytest.mark.parametrize(
    ("name", "split"),
    [
        ("w4a16", {"tensor_parallel_size": 3}),
        ("gptq-actorder", {"tensor_parallel_size": 3}),
        ("modelopt", {"data_parallel_size": 2, "tensor_parallel_size": 2, **WHOLE_EXPERTS}),
    ],
)
def test_int4_and_nvfp4_match_their_dequantized_weights(tiny, tmp_path, name, split):
    from tests.tiny_groups import FORMATS

    widths = {"hidden_size": 192, "intermediate_size": 128, "moe_intermediate_size": 64}
    heads = {"kv_lora_rank": 128, "q_lora_rank": 128, "v_head_dim": 32, "qk_rope_head_dim": 16}
    source = tiny("deepseek_v3", **widths, **heads, head_dim=16, qk_nope_head_dim=32)
    written = FORMATS[name](source, tmp_path)
    with LLM(written.folder, **split, **LIMITS) as llm:
        [output] = llm.generate(random_prompt(45), scored(4, prompt_logprobs=0))
    assert_matches(output, written.dequantized)


@slow
def test_kimis_own_code_is_never_run_and_draft_layers_are_skipped(tiny, tmp_path):
    from safetensors.numpy import load_file, save_file

    folder = shutil.copytree(tiny("deepseek_v3"), tmp_path / "model")
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    auto_map = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    config = json.loads((folder / "config.json").read_text())
    config |= {"model_type": "kimi_k2", "auto_map": auto_map}
    (folder / "config.json").write_text(json.dumps(config))
    extra = {"model.layers.2.eh_proj.weight": np.ones((72, 144), "f4")}
    save_file(load_file(folder / "model.safetensors") | extra, folder / "model.safetensors")
    with LLM(folder, trust_remote_code=True, **LIMITS) as llm:
        [output] = llm.generate(random_prompt(45), scored(4))
    assert_matches(output, reference_model(tiny("deepseek_v3")))
    assert not (tmp_path / "ran").exists()


@slow
@pytest.mark.parametrize("family", ["deepseek_v2", "deepseek_v32"])
def test_a_batch_changes_no_bit_if_asked(tiny, family):
    options = LIMITS | {"dtype": "bfloat16", "enable_prefix_caching": False}
    with LLM(tiny(family), batch_invariant=True, **options) as llm:
        [alone] = llm.generate(random_prompt(45), scored(8))
        _, together = llm.generate([random_prompt(13), random_prompt(45)], scored(8))
    assert alone.outputs[0].logprobs == together.outputs[0].logprobs


@slow
def test_packed_weights_leave_the_absorbed_weight_as_it_is(tiny):
    def answer(mode):
        with LLM(
            tiny("deepseek_v32"), packed_weights=mode, **LIMITS | {"dtype": "bfloat16"}
        ) as llm:
            return llm.generate(random_prompt(45), scored(8))[0].outputs[0].token_ids

    assert answer("on") == answer("off")


@slow
def test_speculation_changes_no_token_of_a_sparse_model(tiny):
    folder = tiny("glm_moe_dsa")
    draft = {"model": str(tiny("deepseek_v32")), "num_speculative_tokens": 3}
    with LLM(folder, speculative_config=draft, **LIMITS) as llm:
        [output] = llm.generate(random_prompt(45), scored(12))
    assert_matches(output, reference_model(folder))


def layout_on_an_h200(folder, **options):
    return abstract_layout(config_of(folder, dtype="bfloat16", **options), target_of(GPUS["h200"]))


@pytest.mark.parametrize(
    ("name", "cache", "size"),
    [("deepseek-r1", "auto", 1152), ("deepseek-r1", "fp8", 576), ("deepseek-v3.2", "fp8", 704)],
)
def test_a_token_caches_only_its_latent_and_its_keys(configs, name, cache, size):
    layout = layout_on_an_h200(configs / name, kv_cache_dtype=cache, tensor_parallel_size=8)
    assert bytes_per_device(abstract_cache(layout, 1, 16)) == 16 * size


@slow
@pytest.mark.parametrize("name", ["deepseek-v2-lite", "deepseek-v3.2", "glm-4.7-flash", "glm-5"])
def test_real_configs_have_the_scale_and_the_parameters_of_transformers(configs, name):
    import jax
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    with torch.device("meta"):
        theirs = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(configs / name))
    layout = layout_on_an_h200(configs / name, hf_overrides={"quantization_config": None})
    [attention] = layout.model.specs(LatentAttention)
    assert attention.scale == pytest.approx(theirs.model.layers[0].self_attn.scaling)
    assert attention.rope.magnitude == pytest.approx(theirs.model.rotary_emb.attention_scaling)
    count = sum(tensor.numel() for tensor in theirs.state_dict().values())
    assert sum(leaf.size for leaf in jax.tree.leaves(Model(layout))) == count


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"model_type": "deepseek_v4"}, "DeepSeek V4.*hyper-connections"),
        ({"indexer_types": ["full", "shared"] * 31}, "indexer_types"),
        ({"index_topk_pattern": "FSSF"}, "indexer_types"),
        ({"index_topk_freq": 4}, "indexer_types"),
        ({"index_topk": 8192}, "index_topk is 8192"),
        ({"q_lora_rank": None}, "q_lora_rank is missing"),
        ({"kv_lora_rank": 1024}, "kv_lora_rank is 1024"),
        ({"qk_rope_head_dim": 7}, "qk_rope_head_dim is 7.*even"),
        ({"scoring_func": "softmax"}, "'softmax'.*'noaux_tc'"),
        ({"moe_layer_freq": 2}, "moe_layer_freq"),
        ({"mlp_layer_types": ["dense"]}, "mlp_layer_types.*list of 61"),
    ],
)
def test_what_would_be_wrong_is_refused(configs, tmp_path, overrides, message):
    config = json.loads((configs / "deepseek-v3.2" / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | overrides))
    with pytest.raises(ConfigError, match=message):
        config_of(tmp_path)


@slow
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("deepseek-v2-lite", {"dtype": "bfloat16"}),
        ("glm-4.7-flash", {"dtype": "float32", "enable_lora": True}),
        ("deepseek-v3.2", {"dtype": "float32", "kv_cache_dtype": "fp8"}),
    ],
)
def test_a_cpu_copies_no_cache_and_keeps_within_its_activation_memory(configs, name, options):
    overrides = {"num_hidden_layers": 2, "first_k_dense_replace": 1}
    layout = layout_of(configs / name, max_model_len=4096, hf_overrides=overrides, **options)
    sizes = {"page_size": 16, "max_num_seqs": 32, "max_num_batched_tokens": 256}
    capacity = Capacity(num_pages=1 << 20, max_loras=int(bool(layout.lora)), **sizes)
    programs = Programs(Model(layout), layout, capacity, 4096)
    lowered = programs.trace(programs.body("forward", 256, bool(layout.lora))).lower()
    used = compile_program(lowered, xla_options(on_gpu=False)).memory_analysis().temp_size_in_bytes
    assert used <= activation_bytes(layout, capacity, 4096) < programs.state.caches[0].size
