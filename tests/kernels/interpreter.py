"""Runs Triton kernels on the CPU. TRITON_INTERPRET=1 must be set before Triton is imported."""

from functools import reduce
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

_patch_tensor = interpreter._patch_lang_tensor


def _patch_tensor_for_new_numpy(tensor, scope):
    """Triton 3.6 calls int() on a one-element array, which NumPy 2.5 refuses."""
    _patch_tensor(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())


def _convert_with_numpy(data, source, target, rounding):
    """Triton's own conversion to FP8 loses the carry when it rounds up, and does not saturate."""
    if source.is_fp8e4nv():
        wide = data.view(jnp.float8_e4m3fn).astype(interpreter._get_np_dtype(target))
        return wide.view(f"uint{target.primitive_bitwidth}")
    if target.is_fp8e4nv():
        return data.clip(-448, 448).astype(jnp.float8_e4m3fn).view(np.uint8)
    if source.is_bf16():
        return data.view(jnp.bfloat16).astype(np.float32).view(np.uint32)
    if target.is_bf16():
        return data.astype(jnp.bfloat16).view(np.uint16)
    return _convert_float(data, source, target, rounding)


def _run_assembly(builder, text, constraints, values, kinds, *_):
    """Interpret the few PTX instructions that kernels inline, on pairs of 16-bit values too."""
    if text == "mov.b32 $0, $1;":  # a barrier to the compiler
        return SimpleNamespace(get_result=values.__getitem__)
    first = constraints.count("=")
    registers = {
        f"${first + n}": np.ascontiguousarray(value.data).view(np.uint32)
        for n, value in enumerate(values)
    }
    for line in text.strip("{}").split(";")[1:-1]:
        opcode, target, *sources = line.replace(",", " ").split()
        operands = [registers[x] if x in registers else np.uint32(int(x, 0)) for x in sources]
        registers[target] = _INSTRUCTIONS[opcode](*operands)
    results = [registers[f"${n}"].view(np.uint16) for n in range(first)]
    kind = kinds[0].scalar  # the interpreter holds a bfloat16 as its bits
    results = [each.view(interpreter._get_np_dtype(kind)) for each in results]
    return SimpleNamespace(get_result=lambda n: interpreter.TensorHandle(results[n], kind))


def _look_up(a, b, c, table):
    terms = (
        (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
        for row in range(8)
        if table >> row & 1
    )
    return reduce(np.bitwise_or, terms)


def _multiply_add_pairs(*words):
    a, b, c = (x.copy().view(jnp.bfloat16).astype(np.float64) for x in np.broadcast_arrays(*words))
    return (a * b + c).astype(jnp.bfloat16).view(np.uint32)


def _binary_op_in_bfloat16(builder, a, b, operation):
    """Triton's own takes a bfloat16's bits for an integer."""
    if not a.dtype.scalar.is_bf16():
        return _binary_op(builder, a, b, operation)
    result = operation(a.data.view(jnp.bfloat16), b.data.view(jnp.bfloat16))
    return interpreter.TensorHandle(result.view(np.uint16), tl.bfloat16)


def _bfloat16(builder, value):
    return interpreter.TensorHandle(np.array([value], jnp.bfloat16).view(np.uint16), tl.bfloat16)


def _dot_rounding_once(builder, a, b, total, *others):
    """Triton's own multiplies a bfloat16's bits as an integer.

    It also sums in float32 by BLAS, whose order on some CPUs depends on a row's place in its tile.
    """
    a, b = (
        interpreter.TensorHandle(x.data.view(jnp.bfloat16).astype(np.float32), tl.float32)
        if x.dtype.is_bf16()
        else x
        for x in (a, b)
    )
    wide = interpreter.TensorHandle(total.data.astype(np.float64), tl.float64)
    result = _dot(builder, a, b, wide, *others).data.astype(total.data.dtype)
    return interpreter.TensorHandle(result, total.dtype.scalar)


_INSTRUCTIONS = {"shl.b32": np.left_shift, "shr.u32": np.right_shift, "and.b32": np.bitwise_and}
_INSTRUCTIONS |= {"lop3.b32": _look_up, "mov.b32": np.copy, "fma.rn.bf16x2": _multiply_add_pairs}
_INSTRUCTIONS |= {"mul.lo.u32": np.multiply}
interpreter._patch_lang_tensor = _patch_tensor_for_new_numpy
interpreter.InterpreterBuilder.create_inline_asm = _run_assembly
_binary_op = interpreter.InterpreterBuilder.binary_op
interpreter.InterpreterBuilder.binary_op = _binary_op_in_bfloat16
interpreter.InterpreterBuilder.get_bf16 = _bfloat16
_dot = interpreter.InterpreterBuilder.create_dot
interpreter.InterpreterBuilder.create_dot = _dot_rounding_once
_convert_float, interpreter._convert_float = interpreter._convert_float, _convert_with_numpy


def reverse_programs(monkeypatch):
    builder, enter = interpreter.interpreter_builder, interpreter.interpreter_builder.set_grid_idx
    monkeypatch.setattr(
        builder, "set_grid_idx", lambda x, *yz: enter(builder.grid_dim[0] - 1 - x, *yz)
    )


def launch(kernel, *inputs, updates=(), outputs=(), grid, gpu, **settings):
    def tensor(value):
        if isinstance(value, tuple):
            return tuple(map(tensor, value))
        if not isinstance(value, jax.Array):
            return value
        if value.dtype == jnp.bfloat16:
            return torch.from_numpy(np.array(value).view(np.int16)).view(torch.bfloat16)
        return torch.from_numpy(np.array(value))

    def array(result):
        if result.dtype == torch.bfloat16:
            return jnp.asarray(result.view(torch.int16).numpy().view(jnp.bfloat16))
        return jnp.asarray(result.numpy())

    def poisoned(out):
        """So that an element which no program writes shows."""
        return jnp.full(out.shape, -7 if out.dtype == "int32" else np.nan, out.dtype)

    updated, fresh = [*map(tensor, updates)], [*map(tensor, jax.tree.map(poisoned, outputs))]
    with np.errstate(all="ignore"):
        kernel[grid](*map(tensor, inputs), *updated, *fresh, **settings)
    return list(map(array, jax.tree.leaves((fresh, updated))))
