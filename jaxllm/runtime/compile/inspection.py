"""What a program does on each device: its collectives, its kernels and its temporaries."""

import re
from collections.abc import Iterator
from math import prod
from typing import Any, NamedTuple

import jax
from jax.extend.core import Jaxpr, jaxprs_in_params

CUBLAS = "cuBLAS"

_KIND_OF_PRIMITIVE = {
    **dict.fromkeys(("psum", "psum_invariant", "pmax", "pmin"), "all-reduce"),
    **dict.fromkeys(("all_gather", "all_gather_invariant"), "all-gather"),
    "reduce_scatter": "reduce-scatter",
    "all_to_all": "all-to-all",
    "ragged_all_to_all": "ragged-all-to-all",
    "ppermute": "collective-permute",
}
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%\S+ = (?P<type>.+?) (?P<opcode>[a-z][a-z-]*)\(")
_CALLEES = re.compile(
    r"\b(?:calls|to_apply|body|condition|\w+_computations?)=\{?((?:%[\w.-]+(?:, )?)+)"
)


class Collective(NamedTuple):
    kind: str  # XLA's name, such as "all-reduce"
    shape: tuple[int, ...]  # of its result on one device; of the largest, if XLA combined several


class Kernel(NamedTuple):
    name: str  # a Triton function, CUBLAS, or another library's entry point
    shared_bytes: int = 0  # for each block, of a Triton kernel


class Contents(NamedTuple):
    """The operations and memory of a compiled program.

    An entry for each place that an operation is called from. A loop's body counts once.
    """

    collectives: list[Collective]
    kernels: list[Kernel]  # without those that XLA generates
    temporary_bytes: int  # all that a run allocates, results included


def inspect(compiled: jax.stages.Compiled) -> Contents:
    collectives, kernels = [], []
    for instruction in _instructions(compiled.as_text() or ""):
        # An asynchronous one is a pair, of which only the second has the result's type.
        kind = instruction["opcode"].removesuffix("-done")
        if kind in _KIND_OF_PRIMITIVE.values():
            sizes = re.findall(r"\[([\d,]*)\]", instruction["type"])
            shapes = [tuple(map(int, filter(None, each.split(",")))) for each in sizes]
            collectives.append(Collective(kind, max(shapes, key=prod)))
        elif kind == "custom-call":
            kernels.append(_kernel(instruction.string))
    used: Any = compiled.memory_analysis()
    fresh = used.temp_size_in_bytes + used.output_size_in_bytes - used.alias_size_in_bytes
    return Contents(collectives, kernels, fresh)


def traced_collectives(traced: jax.stages.Traced) -> list[Collective]:
    """Return the collectives in a traced program, which needs no compiler."""

    def walk(jaxpr: Jaxpr, devices: int) -> Iterator[Collective]:
        for equation in jaxpr.eqns:
            if (kind := _KIND_OF_PRIMITIVE.get(equation.primitive.name)) and devices > 1:
                results: list[Any] = [result.aval for result in equation.outvars]
                yield Collective(kind, max((result.shape for result in results), key=prod))
            mesh = equation.params.get("mesh")
            for inner in jaxprs_in_params(equation.params):
                yield from walk(inner, mesh.size if mesh else devices)

    return list(walk(traced.jaxpr.jaxpr, 1))


def _instructions(hlo: str) -> Iterator[re.Match[str]]:
    computations: dict[str, list[re.Match[str]]] = {}
    for line in hlo.splitlines():
        if line.startswith(("%", "ENTRY")):
            computation = computations[line.partition(" ")[0]] = []
        elif instruction := _INSTRUCTION.match(line):
            computation.append(instruction)

    def walk(name: str) -> Iterator[re.Match[str]]:
        for instruction in computations[name]:
            yield instruction
            if instruction["opcode"] not in ("async-update", "async-done"):
                for callees in _CALLEES.findall(instruction.string.partition("backend_config")[0]):
                    for callee in re.findall(r"%[\w.-]+", callees):
                        yield from walk(callee)

    return walk("ENTRY")


def _kernel(line: str) -> Kernel:
    target = _quoted(line, 'custom_call_target="')
    if shared := re.search(r"\bshared_bytes = (\d+)", line):
        return Kernel(_quoted(line, ' name = "'), int(shared[1]))
    return Kernel(CUBLAS if target.startswith("__cublas") else target)


def _quoted(line: str, after: str) -> str:
    return line.partition(after)[2].partition('"')[0]
