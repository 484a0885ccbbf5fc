"""RMSNorm with one program for each row."""

import jax
import triton
import triton.language as tl

from pallas_kernels import triton_launch
from pallas_kernels.target import Gpu


@triton.jit
def normalize(
    x, weight, residual, out, WIDTH: tl.constexpr, EPS: tl.constexpr, COLUMNS: tl.constexpr
):
    row, columns = tl.program_id(0).to(tl.int64) * WIDTH, tl.arange(0, COLUMNS)
    y = tl.load(x + row + columns, columns < WIDTH, 0.0).to(tl.float32)
    scales = tl.load(weight + columns, columns < WIDTH, 0.0).to(tl.float32)
    if residual is not None:  # before the sum, which no load can pass
        stream = tl.load(residual + row + columns, columns < WIDTH, 0.0)
    y = y * tl.rsqrt(tl.sum(y * y) / WIDTH + EPS) * scales
    if residual is not None:
        y += stream.to(tl.float32)
    tl.store(out + row + columns, y, columns < WIDTH)


def rms_norm(
    x: jax.Array, weight: jax.Array, eps: float, residual: jax.Array | None, gpu: Gpu
) -> jax.Array:
    width = x.shape[-1]
    columns = triton.next_power_of_2(width)
    (y,) = triton_launch.launch(
        normalize,
        *(x, weight, residual),
        outputs=[jax.ShapeDtypeStruct(x.shape, x.dtype)],
        grid=(x.size // width,),
        gpu=gpu,
        num_warps=min(16, max(4, columns // 1024)),
        WIDTH=width,
        EPS=eps,
        COLUMNS=columns,
    )
    return y
