"""Which modules are quantized, and in which scheme."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, Literal, Self


@dataclass(frozen=True, kw_only=True)
class Fp8Scheme:
    name: ClassVar[str] = "FP8"

    block: tuple[int, int] | None = None  # outputs and inputs under one scale; None is whole rows
    # Dynamic scales are for each token or, with blocks, for each block of its inputs.
    activations: Literal["dynamic", "static"] | None = "dynamic"
    input_cap: float | None = None  # on the maximum that a dynamic scale is taken from


type Scheme = Fp8Scheme  # the union of the quantized formats' schemes


@dataclass(frozen=True, kw_only=True)
class Quantization:
    """Each module's scheme, by canonical name. All of a layer's experts share one name."""

    method: str  # as --quantization spells it
    modules: tuple[str, ...] = ()  # those that are quantized
    usual: Scheme
    exceptions: tuple[tuple[str, Scheme], ...] = ()  # what these take instead, if quantized
    fp8_cache: bool = False  # the checkpoint was calibrated for one, and asks for it
    on_load: bool = False  # the checkpoint is not quantized, and the loader does it

    @property
    def name(self) -> str:
        """The name of its weights' format, for messages."""
        return self.usual.name

    def scheme(self, module: str) -> Scheme | None:
        return self._schemes.get(module)

    def with_stored(self, modules: frozenset[str]) -> Self:
        """Return a copy with exactly these modules quantized: tensors outrank the config."""
        return replace(self, modules=tuple(sorted(modules)))

    @cached_property
    def _schemes(self) -> dict[str, Scheme]:
        exceptions = dict(self.exceptions)
        return {module: exceptions.get(module, self.usual) for module in self.modules}
