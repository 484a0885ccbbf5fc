"""FP8 conversions inside Triton kernels. Before sm_89 they are made of bit operations."""

import triton
import triton.language as tl

from pallas_kernels import fp8

FP8_MAX, MIN_SCALE = tl.constexpr(fp8.FP8_MAX), tl.constexpr(fp8.MIN_SCALE)

# Four bytes at a time: extend each one's sign, move its fields into place, and multiply by 2^120,
# the difference between the two exponent biases.
_TO_BFLOAT16 = tl.constexpr("""{
    .reg .b32 low, high, bias, zero;
    mov.b32 bias, 0x7B807B80; mov.b32 zero, 0x80008000;
    prmt.b32 low, $2, 0, 0x9180; prmt.b32 high, $2, 0, 0xB3A2;
    shl.b32 low, low, 4; shl.b32 high, high, 4;
    and.b32 low, low, 0x87F087F0; and.b32 high, high, 0x87F087F0;
    fma.rn.bf16x2 $0, low, bias, zero; fma.rn.bf16x2 $1, high, bias, zero;
}""")


@triton.jit
def widen(values, dtype: tl.constexpr, NATIVE: tl.constexpr):
    """Converts FP8 bytes to `dtype`, exactly. Unless NATIVE, the byte for NaN becomes 480."""
    if NATIVE:
        return values.to(tl.float8e4nv, bitcast=True).to(dtype)
    elif dtype == tl.bfloat16:
        return tl.inline_asm_elementwise(_TO_BFLOAT16, "=r,=r,r", [values], tl.bfloat16, True, 4)
    else:
        bits = (values.to(tl.int8, bitcast=True).to(tl.int16) << 7) & ~0x4000
        return (bits.to(tl.float16, bitcast=True) * 256.0).to(dtype)


@triton.jit
def narrow(x, NATIVE: tl.constexpr):
    """Converts float32 to the nearest FP8 bytes. It saturates, and only NaN becomes NaN."""
    if NATIVE:
        return x.to(tl.float8e4nv).to(tl.uint8, bitcast=True)
    else:
        size = tl.minimum(tl.abs(x), FP8_MAX)
        exponent = tl.maximum(size.to(tl.int32, bitcast=True) >> 23, 127 - 6)
        # Adding a power of two 2^20 times as large leaves four bits, rounded to even.
        sum = size + ((exponent + 20) << 23).to(tl.float32, bitcast=True)
        bits = ((exponent - (127 - 6)) << 3) + (sum.to(tl.int32, bitcast=True) & 0xFF)
        sign = (x.to(tl.int32, bitcast=True) >> 24) & 0x80
        return tl.where(x == x, bits | sign, 0x7F).to(tl.uint8)


@triton.jit
def scale_for(peak):
    """Returns the scale that takes `peak` to the largest FP8 value."""
    return tl.maximum(peak * (1.0 / FP8_MAX), MIN_SCALE)
