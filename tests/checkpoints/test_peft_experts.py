"""Adapters on experts in each layout that PEFT writes, against the updates that peft computes."""

import numpy as np
import peft
import pytest
from peft.tuners.lora import LoraLayer

from jaxllm.checkpoints.lora.peft import read_adapter
from jaxllm.checkpoints.lora.rows import AdapterReader
from jaxllm.checkpoints.safetensors import Checkpoint
from jaxllm.models.decoder import Model
from jaxllm.types.errors import RequestError
from tests.checkpoints.test_peft import configure, edit_tensors, reference_to
from tests.layouts import layout_of
from tests.tiny_adapters import STACKS, adapt, write_adapter
from tests.tiny_models import reference_model

# As in Granite 3.1 1B, the tensor of gates and ups is square.
SQUARE = {"intermediate_size": 36}
BLOCK = "model.layers.1.mlp.experts"


def read(base, folder, **options):
    layout = layout_of(base, enable_lora=True, **options)
    model = AdapterReader(Model(layout), layout, None).adaptable
    updates = read_adapter(reference_to(folder), model, 16, Checkpoint(base))
    return {name: scale * b @ a for name, (a, b, scale) in updates.items()}


def assert_stacks_match(updates, model, inputs_first=False, interleaved=False):
    """Those of layer 1."""
    layers = [
        layer
        for name, layer in model.named_modules()
        if isinstance(layer, LoraLayer) and ".1." in name and getattr(layer, "num_experts", 1) > 1
    ]
    assert layers
    for layer in layers:
        parts = (
            ["gate_proj", "up_proj"] if "gate" in layer.parameter_name else [layer.parameter_name]
        )
        for expert, delta in enumerate(layer.get_delta_weight("default").numpy()):
            each = [updates.pop(f"{BLOCK}.{expert}.{part}") for part in parts]
            ours = np.stack(each, axis=int(interleaved)).reshape(-1, each[0].shape[1])
            np.testing.assert_allclose(ours, delta.T if inputs_first else delta, atol=1e-6)
    assert not [name for name in updates if name.startswith(BLOCK)]


def rename(folder, *changes):
    def edit(tensors):
        for old, new in changes:
            for name in [name for name in tensors if old in name]:
                tensors[name.replace(old, new)] = tensors.pop(name)

    edit_tensors(folder, edit)


@pytest.mark.parametrize("version", ["0.19.1", "0.19.0", None])
@pytest.mark.parametrize("stacks", [STACKS, STACKS[:1], STACKS[1:]], ids=str)
@pytest.mark.parametrize("family", ["granitemoe", "maverick"])
def test_stacked_experts_are_read_with_a_and_b_either_way_round(
    tiny, tmp_path, family, stacks, version
):
    base = tiny(family, **SQUARE)
    model = reference_model(base)
    for module in model.modules():
        module.is_transposed = version != "0.19.1"  # then peft does what it did before
    model = adapt(model, tmp_path, r=3, target_modules=[], target_parameters=stacks)
    # With both stacks the shapes tell, whatever the config says.
    configure(tmp_path, peft_version="0.19.1" if stacks == STACKS else version)
    assert_stacks_match(read(base, tmp_path), model, inputs_first=family == "maverick")


@pytest.mark.parametrize("width", [40, 72])  # the second is square
@pytest.mark.parametrize("parts", [("down", "up"), ("up",), ("down",)], ids=str)
def test_stacks_with_no_gate_are_told_apart_though_a_pair_fits_both(tiny, tmp_path, parts, width):
    base = tiny("nemotron_h", moe_intermediate_size=width)
    stacks = [f"experts.{part}_proj" for part in parts]
    model = adapt(reference_model(base), tmp_path, r=3, target_modules=[], target_parameters=stacks)
    assert_stacks_match(read(base, tmp_path), model)


@pytest.mark.parametrize("version", [peft.__version__, "0.17.0"])
@pytest.mark.parametrize("stacks", [STACKS, STACKS[1:]], ids=str)
def test_interleaved_stacks_whose_order_peft_knows_are_read(tiny, tmp_path, stacks, version):
    """As in the real gpt-oss, the down projection is square, so its shapes tell nothing."""
    base = tiny("gpt_oss", intermediate_size=72)
    model = adapt(reference_model(base), tmp_path, r=3, target_modules=[], target_parameters=stacks)
    configure(tmp_path, peft_version=version)
    assert_stacks_match(read(base, tmp_path), model, inputs_first=True, interleaved=True)


def test_patterns_are_for_the_names_of_parameters(tiny, tmp_path):
    base = tiny("mixtral")
    model = adapt(
        reference_model(base),
        tmp_path,
        target_modules=[],
        target_parameters=[*STACKS, "gate.weight"],
        use_rslora=True,
        rank_pattern={"experts": 1, "1.mlp.experts.down_proj": 5, "gate": 2, "gate.weight": 3},
        alpha_pattern={"gate_up_proj": 7, "gate": 1, r"mlp\.gate\..*": 40},
    )
    updates = read(base, tmp_path)
    router = model.base_model.model.model.layers[1].mlp.gate.get_delta_weight("default")
    np.testing.assert_allclose(updates["model.layers.1.mlp.router"], router, atol=1e-6)
    assert_stacks_match(updates, model)


def test_the_names_of_granite_in_transformers_4_are_read(tiny, tmp_path):
    base, stacks = tiny("granitemoe"), [*STACKS, "router.weight"]
    patterns = {"alpha_pattern": {"down_proj": 3}}
    write_adapter(tmp_path, base, target_modules=[], target_parameters=stacks, **patterns)
    expected = read(base, tmp_path)
    rename(
        tmp_path,
        ("experts.base_layer.", "input_linear."),
        ("experts.", "output_linear."),
        ("router.", "router.layer."),
    )
    parameters = ["input_linear.weight", "output_linear.weight"]
    configure(tmp_path, target_parameters=parameters, alpha_pattern={"output_linear.weight": 3})
    np.testing.assert_equal(read(base, tmp_path), expected)


@pytest.mark.parametrize(("family", "layers"), [("llama4_vision", 4), ("gemma3", 3)])
def test_a_towers_pairs_are_left_out_only_where_they_have_no_effect(tiny, tmp_path, family, layers):
    def untrained_tower(model):
        for name, weight in model.named_parameters():
            if "vision" in name and "lora_B" in name:
                weight.zero_()

    base, no_images = tiny(family), {"limit_mm_per_prompt": {"image": 0}}
    text = [f"model.layers.{layer}.self_attn.q_proj" for layer in range(layers)]
    write_adapter(tmp_path, base, target_modules=["q_proj"])
    with pytest.raises(RequestError, match=r"vision tower.*lora_B.*limit-mm-per-prompt"):
        read(base, tmp_path)
    assert sorted(read(base, tmp_path, **no_images)) == text
    write_adapter(tmp_path, base, target_modules=["q_proj"], edit=untrained_tower)
    assert sorted(read(base, tmp_path)) == text
    write_adapter(tmp_path, base, target_modules=r".*vision.*q_proj")
    with pytest.raises(RequestError, match="no LoRA weights for text"):
        read(base, tmp_path, **no_images)


@pytest.mark.parametrize(
    ("other", "words"),
    [
        ({"num_local_experts": 4}, "32 rows, but this model's 8 experts need 64"),
        ({"intermediate_size": 96}, r"experts\.\w+ has the shape .* trained on"),
    ],
)
def test_stacks_of_another_model_are_refused(tiny, tmp_path, other, words):
    write_adapter(tmp_path, tiny("mixtral", **other), target_modules=[], target_parameters=STACKS)
    with pytest.raises(RequestError, match=words):
        read(tiny("mixtral"), tmp_path)


@pytest.mark.parametrize(("expert", "words"), [(7, "two pairs"), (8, r"experts\.8\.w2.* lacks")])
def test_a_stray_pair_for_one_expert_is_refused(tiny, tmp_path, expert, words):
    def add(tensors):
        stack = f"base_model.model.{BLOCK}"
        module = f"model.layers.1.block_sparse_moe.experts.{expert}.w2"
        tensors[f"{module}.lora_A.weight"] = tensors[f"{stack}.lora_A.weight"][:8].clone()
        tensors[f"{module}.lora_B.weight"] = tensors[f"{stack}.lora_B.weight"][:, :8].contiguous()

    write_adapter(tmp_path, tiny("mixtral"), target_modules=[], target_parameters=STACKS)
    edit_tensors(tmp_path, add)
    with pytest.raises(RequestError, match=words):
        read(tiny("mixtral"), tmp_path)
