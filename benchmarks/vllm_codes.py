"""Fills a vLLM layer's integer and FP4 matrices as jaxllm fills its own: normal values, rounded.

This runs in vLLM's interpreter, and follows the names of vLLM 0.26's parameters before it repacks
them. All codes are drawn alike, so their order within a word does not matter.
"""

from math import log2

import torch

WEIGHT_STD = 0.02

# As in jaxllm/quantization/groups/dummy.py: a group's largest code is about three deviations.
_SCALES = {4: 2**-7, 8: 2**-11}
_NVFP4_GROUP_SCALE = 256.0
_FP4_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_INT8_INPUT_SCALE = 2**-4  # at 1, activations would round to a few small integers
_BYTES_AT_ONCE = 1 << 26  # as they pass through float32


def fill_quantized(layer: torch.nn.Module) -> set[str]:
    """Fill each matrix of codes with all that scales it, and return those parameters' names."""
    parameters = dict(layer.named_parameters(recurse=False))
    filled = set()
    for prefix in ("", "w13_", "w2_"):  # a linear layer, or the two products of experts
        own = {name[len(prefix) :]: x for name, x in parameters.items() if name.startswith(prefix)}
        codes = _first(own, "weight_packed", "qweight", "weight")
        scales = _first(own, "weight_scale", "scales")
        if codes is None or scales is None or codes.is_floating_point() or codes.is_meta:
            continue
        is_fp4 = scales.dtype in (torch.uint8, torch.float8_e4m3fn)
        bits = 4 if is_fp4 else _integer_bits(layer, codes)
        _draw_codes(codes, bits, is_fp4)
        for name, tensor in own.items():
            if tensor is codes or _fill_other(name, tensor.data, codes, scales, bits):
                filled.add(prefix + name)
    return filled


def _first(tensors: dict[str, torch.nn.Parameter], *names: str) -> torch.nn.Parameter | None:
    return next((tensors[name] for name in names if name in tensors), None)


def _integer_bits(layer: torch.nn.Module, codes: torch.nn.Parameter) -> int:
    if codes.dtype == torch.int8:
        return 8
    if factor := getattr(codes, "packed_factor", None):
        bits = 8 * codes.element_size() / factor
    else:  # experts' parameters do not say
        down = _first(dict(layer.named_parameters()), "w2_weight_packed", "w2_qweight")
        assert down is not None, f"{type(layer).__name__} packs its codes in an unknown way"
        sides = vars(layer)["hidden_size"] * vars(layer)["intermediate_size_per_partition"]
        bits = 8 * down[0].nbytes / sides
    assert bits in _SCALES, f"{type(layer).__name__} has codes of {bits} bits, and not of 4 or 8"
    return int(bits)


def _draw_codes(codes: torch.Tensor, bits: int, is_fp4: bool) -> None:
    middle = 1 << (bits - 1)
    sizes = torch.tensor(_FP4_VALUES, device=codes.device, dtype=torch.float32)
    for piece in codes.data.view(torch.uint8).view(-1).split(_BYTES_AT_ONCE):
        values = torch.randn(8 // bits, len(piece), device=piece.device, dtype=torch.float32)
        values *= WEIGHT_STD / _SCALES[bits]
        if is_fp4:
            fields = torch.bucketize(values.abs(), (sizes[1:] + sizes[:-1]) / 2) + 8 * (values < 0)
        else:  # only a plain int8 is in two's complement
            fields = values.round().clamp(-middle, middle - 1).int()
            fields = fields & 0xFF if codes.dtype == torch.int8 else fields + middle
        piece.copy_(fields[0] if bits == 8 else fields[0] | fields[1] << 4)


def _fill_other(
    name: str, tensor: torch.Tensor, codes: torch.Tensor, scales: torch.Tensor, bits: int
) -> bool:
    """Fill a tensor if it says what the codes stand for, and return whether it does."""
    scale = _SCALES[bits]
    if name in ("weight_scale", "scales"):
        stored = {torch.uint8: 127 + int(log2(scale)), torch.float8_e4m3fn: _NVFP4_GROUP_SCALE}
        tensor.fill_(stored.get(tensor.dtype, scale))
    elif name == "weight_scale_2":  # ModelOpt multiplies by its global scale
        tensor.fill_(scale / _NVFP4_GROUP_SCALE)
    elif name == "weight_global_scale":  # compressed-tensors divides by its own
        tensor.fill_(_NVFP4_GROUP_SCALE / scale)
    elif name == "input_scale" and codes.dtype == torch.int8:
        tensor.fill_(_INT8_INPUT_SCALE)
    elif name in ("qzeros", "weight_zero_point"):  # the middle code, in every field
        tensor.view(torch.uint8).fill_(0x88 if bits == 4 else 0x80)
    elif name in ("g_idx", "weight_g_idx"):
        group = 8 * codes.nbytes // bits // scales.numel()
        tensor.copy_(torch.arange(tensor.shape[-1]) // group)
    else:
        return False
    return True
