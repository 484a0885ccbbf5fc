"""FP8 checkpoints compute what compressed-tensors computes from them."""

import copy
import shutil

import jax
import numpy as np
import pytest
import torch

from jaxllm import LLM, SamplingParams
from jaxllm.runtime import start
from tests.matching import CLOSE, TOLERANCE, cosine, log_softmax, random_prompt, reference_logits
from tests.tiny_fp8 import (
    USUALLY_IGNORED,
    alter_tensors,
    calm,
    to_native,
    write_fp8,
    write_fp8_maverick,
)
from tests.tiny_models import SHAPE, reference_model

pytestmark = pytest.mark.skipif(jax.device_count() < 8, reason="needs eight devices")

VOCABULARY = SHAPE["vocab_size"]
# Short and independent: a value that rounds the other way alters all that follows it in a prompt.
PROMPTS = [random_prompt(14, seed)["prompt_token_ids"] for seed in range(5)]
LIMITS = {"max_num_batched_tokens": 16, "max_num_seqs": 1, "num_gpu_blocks_override": 64}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.fixture
def run(monkeypatch, unlimited_logprobs):
    """Serves a folder, and gives the logprobs of the whole vocabulary after each token."""
    unlimited_logprobs(VOCABULARY)
    hasty = {"xla_backend_optimization_level": 0}  # compiling is nearly all that these tests do
    monkeypatch.setattr("jaxllm.runtime.compile.compiler.xla_options", lambda *_, **__: hasty)

    def logprobs(folder, size=1, prompts=PROMPTS, last=False, **options):
        params = SamplingParams(
            max_tokens=1, prompt_logprobs=VOCABULARY, logprobs=VOCABULARY if last else None
        )
        with LLM(folder, dtype="float32", tensor_parallel_size=size, **LIMITS | options) as llm:
            outputs = llm.generate([{"prompt_token_ids": ids} for ids in prompts], params)
        return table(
            [
                row
                for one in outputs
                for row in one.prompt_logprobs[1:] + (one.outputs[0].logprobs or [])
            ]
        )

    return logprobs


def table(rows):
    return np.array([[row[token].logprob for token in range(VOCABULARY)] for row in rows])


def expected(model, prompts=PROMPTS):
    with np.errstate(invalid="ignore"):
        return np.concatenate([log_softmax(reference_logits(model, ids))[:-1] for ids in prompts])


def assert_close(ours, model, fault=None, prompts=PROMPTS):
    assert np.isfinite(ours).all()
    assert cosine(ours, expected(model, prompts)) >= CLOSE
    if fault:
        assert_noticed(fault, model, prompts)


def assert_noticed(fault, model, prompts=PROMPTS):
    """With `fault(name, module)` done to each of its linear modules, a model misses the bar."""
    faulty = copy.deepcopy(model)
    for name, module in faulty.named_modules():
        if isinstance(module, torch.nn.Linear):
            fault(name, module)
    assert not cosine(expected(faulty, prompts), expected(model, prompts)) >= CLOSE


def assert_rounds_alike(ours, quantized):
    """Most positions match, which none would if activations were rounded in any other way."""
    errors = np.abs(ours - expected(quantized.fake_quantized)).max(axis=1)
    assert np.median(errors) < TOLERANCE
    assert np.median(np.abs(ours - expected(quantized.dequantized)).max(axis=1)) > 20 * TOLERANCE
    assert_close(ours, quantized.dequantized)


@pytest.mark.parametrize(
    ("family", "weights", "size"),
    [("qwen3_moe", (16, 32), 3), slow("qwen2", "tensor", 4)],
)
def test_weights_alone_match_their_dequantized_computation(
    tiny, tmp_path, run, family, weights, size
):
    folder, dequantized, _ = write_fp8(tiny(family), tmp_path / "fp8", weights, None)
    assert np.abs(run(folder, size) - expected(dequantized)).max() < TOLERANCE


@pytest.mark.parametrize(
    ("family", "weights", "inputs"),
    [
        ("llama", "channel", "dynamic"),
        slow("mixtral", "tensor", "static"),
        slow("mixtral", (8, 8), "dynamic"),
        slow("scout", "channel", "dynamic"),
    ],
)
def test_activations_are_rounded_as_compressed_tensors_does(
    tiny, tmp_path, run, family, weights, inputs
):
    quantized = write_fp8(tiny(family, edit=calm), tmp_path / "fp8", weights, inputs)
    assert_rounds_alike(run(quantized.folder), quantized)


@pytest.mark.slow
def test_quantizing_on_load_equals_an_fp8_dynamic_checkpoint(tiny, tmp_path, run):
    source = tiny("mixtral", edit=calm)
    assert_rounds_alike(run(source, quantization="fp8"), write_fp8(source, tmp_path / "fp8"))


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama4", "mixtral"])  # one expert for a token, and two
@pytest.mark.usefixtures("run")
def test_narrow_and_unaligned_arrays(tiny, tmp_path, monkeypatch, family):
    def takes_a_neighbours_scale(name, module):
        def shuffled(_, inputs):
            peaks = inputs[0].abs().amax(-1, keepdim=True).clamp(1e-6)
            return inputs[0] / peaks * peaks.roll(1, 0)

        if ".experts." in name:
            module.register_forward_pre_hook(shuffled)

    write = write_fp8_maverick if family == "llama4" else write_fp8
    folder, dequantized, _ = write(tiny(family, edit=calm, intermediate_size=72), tmp_path / "fp8")
    create = start.create_executor
    monkeypatch.setattr(start, "create_executor", lambda config, **_: create(config, warm_up=True))
    options = {"tensor_parallel_size": 8, "enable_expert_parallel": True, "kv_cache_dtype": "fp8"}
    params = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True, logprobs=VOCABULARY)
    with LLM(folder, dtype="float32", **options, **LIMITS) as llm:
        outputs = llm.generate([random_prompt(length) for length in (1, 3, 17)], params)
    prompts, ours, theirs = [], [], []
    for output in outputs:
        prompts.append([*output.prompt_token_ids, *output.outputs[0].token_ids])
        ours += output.outputs[0].logprobs
        theirs += list(expected(dequantized, prompts[-1:])[-params.max_tokens :])
    assert cosine(table(ours), np.array(theirs)) >= CLOSE
    assert_noticed(takes_a_neighbours_scale, dequantized)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "width", "size"), [("llama", 384, 2), ("llama", 384, 8), ("mixtral", 320, 1)]
)
def test_blocks_that_do_not_divide_a_share(tiny, tmp_path, run, family, width, size):
    factors = torch.tensor([0.4, 1.6, 0.8]).repeat_interleave(128)[:width]

    def unlike_blocks(model):
        for name, weight in model.named_parameters():
            if name.endswith(("up_proj.weight", "down_proj.weight")):
                weight *= factors[:, None] if "up_proj" in name else factors.flip(0)

    def counts_blocks_from_its_share(name, module):
        if name.endswith("up_proj"):
            module.weight *= (factors.roll(64) / factors)[:, None]

    source = tiny(family, edit=calm, intermediate_size=width)
    folder, dequantized, _ = write_fp8(source, tmp_path / "fp8", (128, 128), edit=unlike_blocks)
    to_native(folder, weight_block_size=[128, 128], activation_scheme="dynamic", fmt="e4m3")
    assert_close(run(folder, size), dequantized, counts_blocks_from_its_share)


@pytest.mark.slow
@pytest.mark.parametrize("size", [1, 2])
def test_fused_weights_keep_their_own_scales(tiny, tmp_path, run, size):
    def unlike_tensors(model):
        for layer in model.model.layers:
            for name, gain in {"q": 10, "k": 0.1, "v": 100, "o": 0.01}.items():
                getattr(layer.self_attn, f"{name}_proj").weight *= gain
            for expert, gain in zip(layer.mlp.experts, [10, 0.1] * 4, strict=True):
                expert.up_proj.weight *= gain
                expert.down_proj.weight /= gain

    def takes_the_gates_scale(name, module):
        if name.endswith("up_proj"):
            gate = dequantized.get_submodule(name.replace("up_proj", "gate_proj"))
            module.weight *= gate.weight_scale / module.weight_scale

    folder, dequantized, _ = write_fp8(
        tiny("mixtral", edit=calm), tmp_path / "fp8", "tensor", "static", edit=unlike_tensors
    )
    to_native(folder, activation_scheme="static")
    assert_close(run(folder, size), dequantized, takes_the_gates_scale)


def large_values(model):
    for layer in model.model.layers:
        layer.self_attn.q_proj.weight *= 0.5
        layer.self_attn.v_proj.weight *= 320
        layer.self_attn.o_proj.weight /= 320


@pytest.mark.slow
def test_the_cache_uses_stored_scales_and_saturates_without(tiny, tmp_path, run):
    source = tiny(edit=large_values)
    model, peaks = reference_model(source), []
    values = model.model.layers[0].self_attn.v_proj
    values.register_forward_hook(lambda _, __, output: peaks.append(output.abs().max()))
    right = expected(model)
    assert 1700 < max(peaks) < 5 * 448

    def with_scales(**scales):
        shutil.copytree(source, tmp_path / "scaled", dirs_exist_ok=True)
        tensors = {
            f"model.layers.{layer}.self_attn.{name}": torch.tensor(scale)
            for layer in (0, 1)
            for name, scale in scales.items()
        }
        return run(alter_tensors(tmp_path / "scaled", lambda _: tensors), kv_cache_dtype="fp8")

    assert cosine(with_scales(k_scale=0.02, v_scale=5.0), right) >= CLOSE
    assert cosine(with_scales(v_scale=5.0), right) >= CLOSE
    clipped = with_scales()
    assert np.isfinite(clipped).all() and cosine(clipped, right) < CLOSE


@pytest.mark.slow
def test_zero_and_tiny_scales(tiny, tmp_path, run):
    def zeros(model):
        model.model.embed_tokens.weight[[ids[3] for ids in PROMPTS]] = 0
        for layer in model.model.layers:
            layer.self_attn.o_proj.weight[:8, :8] = 0
            layer.mlp.experts[0].up_proj.weight[:8] = 0  # so a block of activations is zero
            for linear in layer.mlp.experts[1].children():
                linear.weight *= 1e-20

    def zero_scales(tensors):
        scales = {name: one for name, one in tensors.items() if name.endswith("weight_scale")}
        assert 1e-24 < scales["model.layers.0.mlp.experts.1.up_proj.weight_scale"].max() < 1e-22
        stand_in = torch.finfo(torch.float32).eps  # the library's, for a block of zeros
        return {name: one.masked_fill(one == stand_in, 0) for name, one in scales.items()}

    def divides_by_zero(name, module):
        def unguarded(_, inputs):
            peaks = inputs[0].abs().amax(-1, keepdim=True)
            return inputs[0] / peaks * peaks

        module.register_forward_pre_hook(unguarded)

    folder, dequantized, _ = write_fp8(
        tiny("mixtral", edit=calm), tmp_path / "fp8", (8, 8), edit=zeros
    )
    assert_close(run(alter_tensors(folder, zero_scales)), dequantized, divides_by_zero)


def rig_router(model):
    """The first feature is positive in every token, and sends it to experts 0 and 1."""
    calm(model)
    model.model.embed_tokens.weight[:, 0] = 0.1
    for layer in model.model.layers:
        layer.self_attn.o_proj.weight[0] = layer.mlp.experts.down_proj[:, 0] = 0
        layer.post_attention_layernorm.weight[0] = 1
        layer.mlp.gate.weight[2:] = 0
        layer.mlp.gate.weight[2:, 0] = -1000


@pytest.mark.slow
def test_empty_and_overloaded_experts(tiny, tmp_path, run):
    def drops_tokens_past_a_fair_share(name, module):
        if name.endswith("down_proj"):
            module.register_forward_hook(lambda _, __, y: y * (torch.arange(len(y)) < 16)[:, None])

    folder, model, _ = write_fp8(tiny("mixtral", edit=rig_router), tmp_path / "fp8")
    chosen = set()
    for layer in model.model.layers:
        layer.mlp.experts.register_forward_pre_hook(
            lambda _, inputs: chosen.update(inputs[1].flatten().tolist())
        )
    prompts = [random_prompt(65)["prompt_token_ids"]]  # a step of 64 tokens, then a step of one
    options = {"enable_expert_parallel": True, "max_num_batched_tokens": 64}
    ours = run(folder, 4, prompts, last=True, **options)
    prompts[0].append(0)  # so that the reference's rows include the last
    assert_close(ours, model, drops_tokens_past_a_fair_share, prompts)
    assert cosine(ours[-1:], expected(model, prompts)[-1:]) >= CLOSE
    assert chosen == {0, 1}


@pytest.mark.slow
def test_exempt_layers_are_not_rounded(tiny, tmp_path, run):
    exempt = "language_model.model.layers.0.self_attn"

    def beyond_fp8(model):
        model.get_submodule(exempt).v_proj.weight *= 1e-4
        model.get_submodule(exempt).o_proj.weight *= 1e4

    def is_cast_with_no_scale(name, module):
        if name.startswith(exempt):
            module.weight.copy_(module.weight.clamp(-448, 448).to(torch.float8_e4m3fn))

    ignore = [*USUALLY_IGNORED, f"re:{exempt}"]
    folder, dequantized, _ = write_fp8(
        tiny("llama4"), tmp_path / "fp8", ignore=ignore, edit=beyond_fp8
    )
    assert_close(run(folder), dequantized, is_cast_with_no_scale)
