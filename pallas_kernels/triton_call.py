"""Makes a Triton kernel one of XLA's own: a plain node of the CUDA graph, with no cost per step.

Through jax-triton, the host visits every call in every step, which takes longer than a small model
takes the GPU. XLA assembles only what its own Triton has compiled, and that is not the version that
the kernels are tuned on. So XLA is given Triton IR that holds our PTX as one piece of assembly.
"""

from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

import jax
from jax.extend.core import Primitive
from jax.interpreters import mlir, xla

from pallas_kernels.triton_ptx import Ptx, Source, compile_to_ptx

TARGET = "__gpu$xla.gpu.triton"
MAX_STATIC_SHARED_BYTES = 48 * 1024


@dataclass(frozen=True)
class Buffer:
    position: int  # among XLA's operands, followed by its results


class Call(NamedTuple):
    source: Source
    values: tuple[Buffer | int, ...]  # one for each parameter that is left in the PTX
    results: tuple[jax.core.ShapedArray, ...]
    aliases: tuple[tuple[int, int], ...]  # an operand, and the result that it becomes
    grid: tuple[int, ...]


def _lower(context: mlir.LoweringRuleContext, *operands: Any, call: Call) -> Any:
    rule = jax.ffi.ffi_lowering(TARGET, operand_output_aliases=dict(call.aliases))
    return rule(context, *operands, **_attributes(call, len(operands) + len(call.results)))


@cache
def _attributes(call: Call, buffers: int) -> dict[str, Any]:
    source, name = call.source, call.source.kernel.__name__
    ptx = compile_to_ptx(source)
    body = ptx.bind([f"buffer{x.position}" if isinstance(x, Buffer) else x for x in call.values])
    return dict(zip(("grid_x", "grid_y", "grid_z"), call.grid, strict=True)) | {
        "name": name,
        "ir": _module(name, ptx, body, buffers, source.max_registers),
        "num_warps": source.warps,
        "num_stages": 1,
        "shared_bytes": ptx.shared_bytes,  # only for those who inspect the program
    }


def _module(name: str, ptx: Ptx, body: str, buffers: int, registers: int | None) -> str:
    # XLA gives up most of the L1 cache for a kernel with any dynamic shared memory.
    dynamic = ptx.shared_bytes > MAX_STATIC_SHARED_BYTES
    lines = [
        f"{{ .reg .b64 buffer<{buffers}>;",
        *(f"mov.b64 buffer{i}, ${i + 1};" for i in range(buffers)),
        "" if dynamic else f".shared .align 1024 .b8 global_smem[{ptx.shared_bytes or 1}];",
        *("{", body.replace("$", "$$"), "} }"),
    ]
    assembly = "\\n".join(lines).replace("\n", "\\n").replace("\t", " ").replace('"', "\\22")
    pointers, pointer = [f"%p{i}" for i in range(buffers)], "!tt.ptr<i32>"
    reserve = release = ""
    if dynamic:  # XLA launches with what the IR allocates
        kilobytes = -(-ptx.shared_bytes // 1024)
        layout = "#ttg.swizzled_shared<{vec = 1, perPhase = 1, maxPhase = 1, order = [0]}>"
        memory = f"!ttg.memdesc<{kilobytes}x1024xi8, {layout}, #ttg.shared_memory, mutable>"
        reserve = f"%shared = ttg.local_alloc : () -> {memory}"
        # This is never reached, but uses shared memory, so that XLA declares it: one thread runs
        # the atomic, and all of them need its result for the empty assembly.
        release = f"""ttg.local_dealloc %shared : {memory}
            %old = tt.atomic_rmw exch, relaxed, gpu, %p0, %unused : ({pointer}, i32) -> i32
            %kept = tt.elementwise_inline_asm ""
                {{constraints = "=r,r", packed_element = 1 : i32, pure = false}}
                %old : i32 -> i32"""
    limit = f"attributes {{ttg.maxnreg = {registers} : i32}}" if registers else ""
    return f"""module {limit} {{
        tt.func public @{name}({", ".join(f"{each}: {pointer}" for each in pointers)}) {{
            {reserve}
            %unused = tt.elementwise_inline_asm "{assembly}"
                {{constraints = "=r{",l" * buffers}", packed_element = 1 : i32, pure = false}}
                {", ".join(pointers)} : {", ".join([pointer] * buffers)} -> i32
            {release}
            tt.return
        }}
    }}"""


primitive = Primitive("triton_kernel")
primitive.multiple_results = True
primitive.def_impl(partial(xla.apply_primitive, primitive))
primitive.def_abstract_eval(lambda *_, call: call.results)
mlir.register_lowering(primitive, _lower, platform="cuda")
