"""Reads a kernel's use of registers and shared memory from NVIDIA's assembler, with no GPU."""

import re
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
from triton import knobs

from pallas_kernels.triton_call import Buffer, Call, primitive
from pallas_kernels.triton_ptx import compile_to_ptx


class Usage(NamedTuple):
    registers: int  # of each thread
    spilled_bytes: int
    shared_bytes: int


def launches(function: Callable[..., Any], **arrays: Any) -> list[Call]:
    equations = jax.make_jaxpr(function)(**arrays).eqns
    return [each.params["call"] for each in equations if each.primitive is primitive]


def whole_ptx(call: Call) -> str:
    capability, threads = call.source.compute_capability, 32 * call.source.warps
    buffers = [f"buffer{x.position}" for x in call.values if isinstance(x, Buffer)]
    values = [f"buffer{x.position}" if isinstance(x, Buffer) else x for x in call.values]
    limit = call.source.max_registers
    return f""".version 8.7
        .target sm_{capability}{"a" if capability >= 90 else ""}
        .address_size 64
        .extern .shared .align 16 .b8 global_smem[];
        .visible .entry kernel({", ".join(f".param .u64 to_{name}" for name in buffers)})
        .reqntid {threads} {f".maxnreg {limit}" if limit else ""} {{
            {"".join(f".reg .b64 {name}; ld.param.u64 {name}, [to_{name}];" for name in buffers)}
            {compile_to_ptx(call.source).bind(values)}
        }}"""


def assemble(call: Call) -> Usage:
    ptx = whole_ptx(call)
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "kernel.ptx").write_text(ptx)
        target = re.findall(r"\.target (\w+)", ptx)[0]
        command = [knobs.nvidia.ptxas.path, "-v", f"--gpu-name={target}", "kernel.ptx"]
        run = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    registers, spilled = (
        int(re.findall(rf"(\d+) {unit}", run.stderr)[0]) for unit in ("registers", "bytes spill")
    )
    return Usage(registers, spilled, compile_to_ptx(call.source).shared_bytes)
