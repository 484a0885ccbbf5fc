"""The codes and scales that vLLM is given stand for weights of the size that jaxllm draws.

The layers have the parameters that vLLM 0.26 creates, and other libraries decode them.
"""

import pytest
import torch
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from benchmarks.vllm_codes import fill_quantized

EXPERTS, OUT, IN = 3, 64, 256


def filled(layer, **parameters):
    for name, (dtype, *shape) in parameters.items():
        tensor = torch.zeros(shape, dtype=dtype)
        layer.register_parameter(name, torch.nn.Parameter(tensor, requires_grad=False))
    for name, factor in vars(layer).pop("factors", {}).items():
        getattr(layer, name).packed_factor = factor
    torch.manual_seed(0)
    assert fill_quantized(layer) == parameters.keys() - {"bias"}
    return layer


def layer_with(**attributes):
    layer = torch.nn.Module()
    vars(layer).update(attributes)
    return layer


def assert_realistic(weight):
    """Uniform codes with this deviation would have no tails."""
    weight = weight.float()
    assert weight.std() == pytest.approx(0.02, rel=0.04)
    assert abs(weight.mean()) < 0.001
    assert 0.02 < (weight.abs() > 0.04).float().mean() < 0.06


@pytest.mark.parametrize("bits", [4, 8])
def test_compressed_tensors_integers_with_zero_points_and_an_order(bits):
    layer = filled(
        layer_with(factors={"weight_packed": 32 // bits}),
        weight_packed=(torch.int32, OUT, IN * bits // 32),
        weight_scale=(torch.bfloat16, OUT, IN // 64),
        weight_zero_point=(torch.int32, OUT * bits // 32, IN // 64),
        weight_g_idx=(torch.int32, IN),
        bias=(torch.bfloat16, OUT),
    )
    codes = unpack_from_int32(layer.weight_packed, bits, (OUT, IN)).int()
    zeros = unpack_from_int32(layer.weight_zero_point, bits, (OUT, IN // 64), packed_dim=0)
    groups = layer.weight_g_idx
    assert groups.bincount().tolist() == [64] * 4
    assert_realistic((codes - zeros[:, groups]) * layer.weight_scale[:, groups])


@pytest.mark.parametrize("bits", [4, 8])
def test_the_width_of_awq_experts_codes_is_found_from_their_sizes(bits):
    shapes = {"w13": (IN, 2 * OUT), "w2": (OUT, IN)}
    parameters = {}
    for part, (inputs, outputs) in shapes.items():
        parameters[f"{part}_qweight"] = (torch.int32, EXPERTS, inputs, outputs * bits // 32)
        parameters[f"{part}_qzeros"] = (torch.int32, EXPERTS, 1, outputs * bits // 32)
        parameters[f"{part}_scales"] = (torch.float16, EXPERTS, 1, outputs)
    layer = filled(layer_with(hidden_size=IN, intermediate_size_per_partition=OUT), **parameters)
    for part, (inputs, outputs) in shapes.items():
        codes, zeros, scales = (
            getattr(layer, f"{part}_{kind}")[-1] for kind in ("qweight", "qzeros", "scales")
        )
        codes = unpack_from_int32(codes, bits, (inputs, outputs)).int()
        assert_realistic((codes - unpack_from_int32(zeros, bits, (1, outputs))) * scales)


def test_plain_int8():
    layer = filled(layer_with(), weight=(torch.int8, OUT, IN), weight_scale=(torch.float32, OUT, 1))
    assert_realistic(layer.weight * layer.weight_scale)


def test_mxfp4_experts():
    layer = filled(
        layer_with(),
        w2_weight=(torch.uint8, EXPERTS, OUT, IN // 2),
        w2_weight_scale=(torch.uint8, EXPERTS, OUT, IN // 32),
    )
    blocks = layer.w2_weight.reshape(EXPERTS, OUT, -1, 16)
    assert_realistic(convert_moe_packed_tensors(blocks, layer.w2_weight_scale))


@pytest.mark.parametrize(
    ("codes", "global_scale", "power"),
    [("weight", "weight_scale_2", 1), ("weight_packed", "weight_global_scale", -1)],
    ids=["modelopt", "compressed-tensors"],
)
def test_nvfp4_under_its_global_scale(codes, global_scale, power):
    parameters = {codes: (torch.uint8, OUT, IN // 2), global_scale: (torch.float32, 1)}
    layer = filled(layer_with(), weight_scale=(torch.float8_e4m3fn, OUT, IN // 16), **parameters)
    scales = layer.weight_scale.float() * getattr(layer, global_scale) ** power
    values = unpack_fp4_from_uint8(getattr(layer, codes), OUT, IN)
    assert_realistic(values * scales.repeat_interleave(16, dim=1))
