"""Checkpoints of integers and FP4, each with a transformers model of its dequantized weights.

compressed-tensors chooses the scales, rounds, and dequantizes. It also writes its own formats.
The other formats' libraries are too heavy to depend on, so its codes are packed again here.
"""

import copy
import shutil
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32, unpack_from_int32
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from compressed_tensors.quantization.lifecycle.forward import fake_quantize
from compressed_tensors.quantization.quant_scheme import PRESET_SCHEMES
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file

from tests.tiny_fp8 import (
    USUALLY_IGNORED,
    alter_config,
    alter_tensors,
    save_compressed,
    with_separate_experts,
)
from tests.tiny_models import reference_model

# Three devices cut the groups of 64 in every row-parallel layer, and pad the MLPs.
WIDTHS = {"hidden_size": 192, "intermediate_size": 256, "head_dim": 32}
_BY_FAMILY = {
    "phi3": {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0}},
    "qwen3_moe": {"moe_intermediate_size": 256},
    "glm4_moe": {"moe_intermediate_size": 64},
    **{name: {"intermediate_size_mlp": 192} for name in ("scout", "llama4", "llama4_vision")},
}
IGNORED = (*USUALLY_IGNORED, "re:.*vision", "re:.*modal")


class Written(NamedTuple):
    folder: Path
    dequantized: Any


def wide(tiny, family, **overrides):
    """A tiny checkpoint whose widths are whole groups."""
    return tiny(family, **WIDTHS | _BY_FAMILY.get(family, {}) | overrides)


def integers(bits=4, group=64, symmetric=True, inputs=None):
    """A scheme. `group` is a size, "channel" or "tensor"."""
    scales = {"strategy": group} if isinstance(group, str) else {"group_size": group}
    weights = {"type": "int", "num_bits": bits, "symmetric": symmetric, "strategy": "group"}
    return {"weights": weights | scales, "input_activations": inputs}


def preset(name):
    return copy.deepcopy(PRESET_SCHEMES[name])


def write_compressed(source, folder, scheme, *, others=(), ignore=IGNORED, orders=None):
    """`others` has (target, scheme) for the modules that differ.

    `orders(name, inputs)` may permute a module's inputs, whose groups are then of that order.
    The dequantized model has them back in place, and the checkpoint does not.
    """
    model = with_separate_experts(source)
    dequantized = copy.deepcopy(model)
    each = enumerate([("Linear", scheme), *others])
    groups = {f"group_{index}": {"targets": [target]} | own for index, (target, own) in each}
    config = QuantizationConfig(config_groups=groups, ignore=list(ignore))
    apply_quantization_config(model, config, show_progress=False)
    for name, module in model.named_modules():
        if hasattr(module, "quantization_scheme"):
            inputs = module.weight.shape[1]
            order = orders(name, inputs) if orders else torch.arange(inputs)
            module.weight.data = module.weight[:, order]
            dequantized.get_submodule(name).weight[:, order] = _calibrate(module)
    save_compressed(model, source, folder)
    return Written(folder, dequantized)


def _calibrate(module):
    """Set a module's scales, and return its weight as they round it."""
    weight, arguments = module.weight, module.quantization_scheme.weights
    rows = 1 if arguments.strategy == "tensor" else len(weight)
    groups = weight.reshape(rows, -1, arguments.group_size or weight.numel() // rows)
    # Zero points then span their range. Without this they would all lie near the middle.
    if not arguments.symmetric:
        groups[::7], groups[3::7] = groups[::7].abs() / 2, -groups[3::7].abs() / 2
    whole = getattr(module, "weight_global_scale", None)
    if whole is not None:
        whole.data = generate_gparam(weight.min(), weight.max())
    scale, zero = calculate_qparams(groups.amin(-1), groups.amax(-1), arguments, whole)
    if arguments.type == "int":  # as AWQ and GPTQ store it
        scale = scale.half().float()
    for kind, value in {"weight_scale": scale, "weight_zero_point": zero}.items():
        if (parameter := getattr(module, kind, None)) is not None:
            parameter.data = value.reshape(parameter.shape).to(parameter.dtype)
    for kind in ("input_scale", "input_global_scale"):
        if hasattr(module, kind):
            getattr(module, kind).data.fill_(3.0)
    zero = getattr(module, "weight_zero_point", None)
    return fake_quantize(weight, module.weight_scale, zero, arguments, global_scale=whole)


def shared_orders(name, inputs):
    """As calibration gives them: one order for all the projections that read the same inputs."""
    parent, _, own = name.rpartition(".")
    return own_orders(name if own in ("o_proj", "down_proj") else parent, inputs)


def own_orders(name, inputs):
    seed = int.from_bytes(name.encode()) % (2**31 - 1)
    return torch.randperm(inputs, generator=torch.Generator().manual_seed(seed))


def _respell(folder, marker, spell, config=None):
    """Replace the tensors of each module that has the kind `marker` by `spell(name, tensors)`."""

    def change(tensors):
        changed = {}
        for module in (name.removesuffix(marker) for name in tensors if name.endswith(marker)):
            own = {k.removeprefix(module): v for k, v in tensors.items() if k.startswith(module)}
            changed |= {module + kind: None for kind in own if kind != "bias"}
            changed |= {module + k: v for k, v in spell(module[:-1], own).items()}
        return changed

    alter_tensors(folder, change)
    if config:
        alter_config(folder, lambda values: values.update(quantization_config=config))


def _unpacked(name, tensors, orders=None):
    """Return the bits, unsigned codes [out, in] and zero points, and each input's group."""
    shape, scales = tensors["weight_shape"], tensors["weight_scale"]
    bits = 32 * tensors["weight_packed"].shape[1] // int(shape[1])
    codes = unpack_from_int32(tensors["weight_packed"], bits, shape).long()
    zeros = torch.zeros(scales.shape, dtype=torch.long)
    if "weight_zero_point" in tensors:
        zeros += unpack_from_int32(tensors["weight_zero_point"], bits, scales.shape, packed_dim=0)
    inputs, middle = codes.shape[1], 2 ** (bits - 1)
    places = orders(name, inputs).argsort() if orders else torch.arange(inputs)
    groups = (places // (inputs // scales.shape[1])).int()
    return bits, codes[:, places] + middle, zeros + middle, groups


def _words(codes, bits, order=None):
    """Pack rows into int32. Field n holds the code `order[n]`, and a negative one borrows."""
    fields = codes.unflatten(1, (-1, 32 // bits))[..., order or slice(None)]
    return (fields << torch.arange(0, 32, bits)).sum(-1).int()


def awq_tensors(codes, zeros, scales):
    """From codes [out, in], and zero points and scales [out, groups]."""
    pack = partial(_words, bits=4, order=[0, 2, 4, 6, 1, 3, 5, 7])
    return {"qweight": pack(codes.T), "qzeros": pack(zeros.T), "scales": scales.T.half()}


def gptq_tensors(codes, zeros, scales, groups, bits, version):
    return {
        "qweight": _words(codes, bits).T,
        "qzeros": _words(zeros.T - int(version == "gptq"), bits),
        "scales": scales.T.half(),
        "g_idx": groups,
    }


def write_awq(source, folder):
    def spell(name, tensors):
        return awq_tensors(*_unpacked(name, tensors)[1:3], tensors["weight_scale"])

    written = write_compressed(source, folder, integers(symmetric=False))
    config = {"quant_method": "awq", "bits": 4, "group_size": 64, "zero_point": True}
    _respell(folder, "weight_packed", spell, config | {"version": "gemm"})
    return written


def write_gptq(
    source, folder, bits=4, group=64, sym=True, orders=None, version="gptq", dynamic=None
):
    """`dynamic` is as in the config: settings by "+:" and a pattern, or nothing by "-:"."""
    config = {"bits": bits, "group_size": group, "sym": sym}

    def scheme(bits, group_size, sym):
        return integers(bits, "channel" if group_size == -1 else group_size, sym)

    def spell(name, tensors):
        bits, codes, zeros, groups = _unpacked(name, tensors, orders)
        return gptq_tensors(codes, zeros, tensors["weight_scale"], groups, bits, version)

    rules = (dynamic or {}).items()
    others = [(f"re:{key[2:]}", scheme(**config | own)) for key, own in rules if key[0] == "+"]
    ignore = [*IGNORED, *(f"re:{key[2:]}" for key, _ in rules if key[0] == "-")]
    written = write_compressed(
        source, folder, scheme(**config), others=others, ignore=ignore, orders=orders
    )
    config |= {"desc_act": bool(orders), "checkpoint_format": version, "dynamic": dynamic}
    _respell(folder, "weight_packed", spell, config | {"quant_method": "gptq"})
    return written


def write_actorder(source, folder):
    """compressed-tensors with `actorder: group`, which its current release no longer writes."""

    def spell(name, tensors):
        bits, codes, _, groups = _unpacked(name, tensors, shared_orders)
        packed = pack_to_int32((codes - 8).to(torch.int8), bits)
        return tensors | {"weight_packed": packed, "weight_g_idx": groups}

    def declare(config):
        config["quantization_config"]["config_groups"]["group_0"]["weights"]["actorder"] = "group"

    written = write_compressed(source, folder, integers(), orders=shared_orders)
    _respell(folder, "weight_packed", spell)
    alter_config(folder, declare)
    return written


def write_modelopt(source, folder, in_fp8=None):
    """NVFP4. With the pattern `in_fp8`, those modules are FP8, and the precision is mixed."""
    algorithms = {}

    def spell(name, tensors):
        if "weight_packed" not in tensors:
            algorithms[name] = {"quant_algo": "FP8"}
            return tensors
        algorithms[name] = {"quant_algo": "NVFP4", "group_size": 16}
        return {
            "weight": tensors["weight_packed"],
            "weight_scale": tensors["weight_scale"],
            "weight_scale_2": 1 / tensors["weight_global_scale"].reshape(()),
            "input_scale": 1 / tensors["input_global_scale"].reshape(()),
        }

    others = [(f"re:{in_fp8}", preset("FP8"))] if in_fp8 else []
    written = write_compressed(source, folder, preset("NVFP4"), others=others)
    _respell(folder, "weight_scale", spell)
    config = {"quant_algo": "NVFP4", "group_size": 16, "exclude_modules": ["lm_head"]}
    if in_fp8:
        config = {"quant_algo": "MIXED_PRECISION", "quantized_layers": algorithms}
    described = {"producer": {"name": "modelopt"}, "quantization": config}
    alter_config(folder, lambda values: values.update(quantization_config=described))
    return written


def write_mxfp4(source, folder):
    """From a tiny gpt-oss: random codes, stored as published and dequantized by transformers."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    model, generator, changed = reference_model(source), torch.Generator().manual_seed(0), {}
    for name, weight in load_file(source / "model.safetensors").items():
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            experts, inputs, outputs = weight.shape
            draw = partial(torch.randint, generator=generator, dtype=torch.uint8)
            blocks = draw(256, (experts, outputs, inputs // 32, 16))
            usual = 127 + int((weight.std() / 3).log2().round())
            scales = draw(usual - 2, usual + 2, blocks.shape[:3])
            changed |= {name: None, f"{name}_blocks": blocks, f"{name}_scales": scales}
            decoded = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
            model.get_parameter(name).copy_(decoded)
    alter_tensors(shutil.copytree(source, folder, dirs_exist_ok=True), lambda _: changed)
    exempt = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "lm_head"]
    config = {"quant_method": "mxfp4", "modules_to_not_convert": exempt}
    alter_config(folder, lambda values: values.update(quantization_config=config))
    return Written(folder, model)


_STATIC_INT8 = {"type": "int", "num_bits": 8, "strategy": "tensor", "symmetric": False}
_WEIGHTS_IN_FP8 = {"weights": {"type": "float", "num_bits": 8, "strategy": "channel"}}

# By name: `write(source, folder)`.
FORMATS = {
    "w4a16": partial(write_compressed, scheme=integers()),
    "w4a16-asymmetric": partial(write_compressed, scheme=integers(group=32, symmetric=False)),
    "w4a16-actorder": write_actorder,
    "w8a16": partial(write_compressed, scheme=integers(8, "channel")),
    "w8a8": partial(write_compressed, scheme=preset("W8A8")),
    "w8a8-static": partial(write_compressed, scheme=integers(8, "tensor", inputs=_STATIC_INT8)),
    "nvfp4": partial(write_compressed, scheme=preset("NVFP4")),
    "mxfp4": partial(write_compressed, scheme=preset("MXFP4A16")),
    # Every fused weight has parts of different formats, one of which is unquantized.
    "mixed": partial(
        write_compressed,
        scheme=integers(),
        others=[("re:.*k_proj", _WEIGHTS_IN_FP8), ("re:.*up_proj", preset("NVFP4A16"))],
        ignore=(*IGNORED, "re:.*v_proj"),
    ),
    "awq": write_awq,
    "gptq": write_gptq,
    "gptq-asymmetric": partial(write_gptq, sym=False),
    "gptq-v2-8bit": partial(write_gptq, bits=8, group=-1, sym=False, version="gptq_v2"),
    "gptq-actorder": partial(write_gptq, sym=False, orders=shared_orders),
    "gptq-mixed": partial(
        write_gptq,
        orders=own_orders,
        dynamic={r"-:.*\.0\.self_attn\.k_proj": {}, "+:.*v_proj": {"bits": 8, "group_size": 32}},
    ),
    "modelopt": write_modelopt,
}
