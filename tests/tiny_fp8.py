"""Tiny checkpoints quantized by compressed-tensors, with that library's own computation of them."""

import copy
import json
import shutil
from collections import OrderedDict
from pathlib import Path
from typing import Any, NamedTuple

import torch
from compressed_tensors import ModelCompressor
from compressed_tensors.quantization import (
    QuantizationConfig,
    apply_quantization_config,
    disable_quantization,
)
from compressed_tensors.quantization.utils import calculate_qparams
from safetensors.torch import load_file, save_file
from torch import nn

from tests.matching import random_prompt
from tests.tiny_models import reference_model

USUALLY_IGNORED = ("re:.*lm_head", r"re:.*\.(router|gate)$", "re:vision_model", "re:multi_modal")
# As in Meta's FP8 checkpoint, only the routed experts are left to quantize.
MAVERICK_IGNORED = (
    *USUALLY_IGNORED,
    "re:.*self_attn",
    "re:.*shared_expert",
    r"re:.*feed_forward\.\w+_proj",
)
_FP8 = {"type": "float", "num_bits": 8}
_INPUTS = {
    None: None,
    "static": _FP8 | {"strategy": "tensor"},
    "dynamic": _FP8 | {"strategy": "token", "dynamic": True},
}


class Quantized(NamedTuple):
    folder: Path
    dequantized: Any  # the weights times their scales, with activations left alone
    fake_quantized: Any  # activations rounded too


class SeparateExperts(nn.ModuleList):
    """A linear module for each expert and projection, as quantizers need them."""

    def __init__(self, fused, inputs_first):
        super().__init__()
        # gpt-oss has biases, and a gate of its own whose inputs alternate.
        self.own_gate = fused._apply_gate if hasattr(fused, "down_proj_bias") else None
        self.activation = getattr(fused, "act_fn", nn.functional.silu).__call__
        for index, (gate_up, down) in enumerate(
            zip(fused.gate_up_proj, fused.down_proj, strict=True)
        ):
            weights = [*gate_up.T.chunk(2), down.T] if inputs_first else [*gate_up.chunk(2), down]
            biases = [None] * 3
            if self.own_gate:
                both = fused.gate_up_proj_bias[index]
                weights = [gate_up.T[::2], gate_up.T[1::2], down.T]
                biases = [both[::2], both[1::2], fused.down_proj_bias[index]]
            self.append(expert := nn.Module())
            for name, weight, bias in zip(("gate", "up", "down"), weights, biases, strict=True):
                linear = nn.Linear(*weight.shape[::-1], bias=bias is not None)
                linear.weight.data = weight.contiguous().clone()
                if bias is not None:
                    linear.bias.data = bias.clone()
                expert.add_module(f"{name}_proj", linear)

    def forward(self, x, chosen=None, weights=None):
        def run(expert, x):
            gate, up = expert.gate_proj(x), expert.up_proj(x)
            if self.own_gate:
                return expert.down_proj(self.own_gate(torch.stack([gate, up], -1).flatten(-2)))
            return expert.down_proj(self.activation(gate) * up)

        if chosen is None:  # Llama 4 hands every expert a gated copy of the tokens
            return torch.cat(list(map(run, self, x.chunk(len(self)))))
        gates = torch.zeros(len(x), len(self)).scatter(1, chosen, weights)
        return sum(gates[:, [number]] * run(expert, x) for number, expert in enumerate(self))


class SeparateUngatedExperts(nn.ModuleList):
    """The same for experts with no gate."""

    def __init__(self, fused):
        super().__init__()
        for weights in zip(fused.up_proj, fused.down_proj, strict=True):
            up, down = (nn.Linear(*weight.shape[::-1], bias=False) for weight in weights)
            up.weight.data, down.weight.data = (weight.clone() for weight in weights)
            self.append(nn.Sequential(OrderedDict(up_proj=up, act=fused.act_fn, down_proj=down)))

    def forward(self, x, chosen, weights):
        gates = torch.zeros(len(x), len(self)).scatter(1, chosen, weights)
        return sum(gates[:, [number]] * expert(x) for number, expert in enumerate(self))


def with_separate_experts(source):
    model = reference_model(source)
    for module in list(model.modules()):
        if hasattr(getattr(module, "experts", None), "gate_up_proj"):
            module.experts = SeparateExperts(module.experts, "Llama4" in type(module).__name__)
        elif hasattr(getattr(module, "experts", None), "up_proj"):
            module.experts = SeparateUngatedExperts(module.experts)
    return model.requires_grad_(False)


def calm(model):
    """Without this, compressed-tensors' own rounding of activations can miss the bar."""
    for name, weight in model.named_parameters():
        weight *= 8 if "embed_tokens" in name else 0.5 if "q_proj" in name else 1


def write_fp8(
    source, folder, weights="channel", inputs="dynamic", *, ignore=USUALLY_IGNORED, edit=None
):
    """`weights` is "tensor", "channel" or a block's shape. `edit(model)` precedes quantizing."""
    model = with_separate_experts(source)
    if edit:
        edit(model)
    peaks = _input_peaks(model) if inputs == "static" else {}

    scheme = {"targets": ["Linear"], "input_activations": _INPUTS[inputs]}
    if isinstance(weights, str):
        scheme["weights"] = _FP8 | {"strategy": weights}
    else:
        scheme["weights"] = _FP8 | {"strategy": "block", "block_structure": list(weights)}
        if inputs:
            scheme["input_activations"] = _INPUTS[inputs] | {
                "strategy": "group",
                "group_size": weights[1],
            }
    config = QuantizationConfig(config_groups={"group_0": scheme}, ignore=list(ignore))
    apply_quantization_config(model, config, show_progress=False)
    for module in model.modules():
        if scheme := getattr(module, "quantization_scheme", None):
            _set_scale(module, "weight", _weight_peaks(module.weight, weights), scheme.weights)
            if peaks:
                _set_scale(module, "input", peaks[module], scheme.input_activations)

    save_compressed(model, source, folder).decompress_model(model)
    if peaks:
        _share_input_scales(model)
    return Quantized(folder, copy.deepcopy(model).apply(disable_quantization), model)


def save_compressed(model, source, folder):
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    shutil.copytree(source, folder, dirs_exist_ok=True)
    tensors = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    save_file(tensors, folder / "model.safetensors")
    compressor.update_config(folder)
    return compressor


def write_fp8_maverick(source, folder, inputs="dynamic"):
    """From `tiny("llama4")`: the published checkpoint's format."""
    quantized = write_fp8(source, folder, inputs=inputs, ignore=MAVERICK_IGNORED)
    alter_config(folder, lambda config: config["text_config"].update(for_llm_compressor=True))
    return quantized


def to_native(folder, **settings):
    """Respell a checkpoint in transformers' own `fp8` format."""
    alter_config(
        folder,
        lambda config: config.update(quantization_config={"quant_method": "fp8", **settings}),
    )
    if settings.get("weight_block_size"):
        alter_tensors(folder, lambda tensors: renamed(tensors, "weight_scale", "weight_scale_inv"))


def renamed(tensors, old, new):
    """A change for `alter_tensors`."""
    names = [name for name in tensors if name.endswith(old)]
    return dict.fromkeys(names) | {name.removesuffix(old) + new: tensors[name] for name in names}


def alter_tensors(folder, change):
    """`change(tensors)` gives new tensors by name, or None to remove one."""
    tensors = load_file(folder / "model.safetensors")
    tensors |= change(tensors)
    kept = {name: one.contiguous().clone() for name, one in tensors.items() if one is not None}
    save_file(kept, folder / "model.safetensors")
    return folder


def alter_config(folder, change):
    config = json.loads((folder / "config.json").read_text())
    change(config)
    (folder / "config.json").write_text(json.dumps(config))


def _weight_peaks(weight, strategy):
    if strategy == "tensor":
        return weight.abs().max()
    block = (1, weight.shape[1]) if strategy == "channel" else strategy
    return nn.functional.max_pool2d(weight.abs()[None], block, ceil_mode=True)[0]


def _input_peaks(model):
    peaks = {}

    def observe(module, inputs):
        peaks[module] = 1.25 * inputs[0].abs().max()  # room for other prompts

    linears = [module for module in model.modules() if isinstance(module, nn.Linear)]
    hooks = [module.register_forward_pre_hook(observe) for module in linears]
    model(torch.tensor([random_prompt(100, seed=1)["prompt_token_ids"]]))
    for hook in hooks:
        hook.remove()
    return peaks


def _set_scale(module, kind, peaks, arguments):
    getattr(module, f"{kind}_scale").data.copy_(calculate_qparams(-peaks, peaks, arguments)[0])


def _share_input_scales(model):
    """A layer's experts are run with the largest of their scales."""
    for experts in model.modules():
        if isinstance(experts, SeparateExperts):
            for alike in zip(*(expert.children() for expert in experts), strict=True):
                largest = max(linear.input_scale.item() for linear in alike)
                for linear in alike:
                    linear.input_scale.data.fill_(largest)
