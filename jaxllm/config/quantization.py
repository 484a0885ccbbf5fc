"""Which modules are quantized, and in which scheme."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, Literal, Self

# The values of --quantization that name each `quant_method`. vLLM's others pick among its kernels.
FLAGS = {
    "awq": ("awq", "awq_marlin", "auto_awq", "moe_wna16"),
    "compressed-tensors": ("compressed-tensors",),
    "fbgemm_fp8": ("fbgemm_fp8",),
    "fp8": ("fp8",),
    "gptq": ("gptq", "gptq_marlin", "auto_gptq", "moe_wna16"),
    "modelopt": ("modelopt", "modelopt_fp4", "modelopt_mixed"),
    "mxfp4": ("mxfp4", "gpt_oss_mxfp4"),
}
OTHER_CHECKPOINT = (
    "Use a copy of the model in AWQ, GPTQ, compressed-tensors, NVFP4, MXFP4 or FP8, or its "
    "bfloat16 weights, with --quantization fp8 to halve their size."
)
_UNREAD = {"gguf": "GGUF", "bitsandbytes": "bitsandbytes"}


def why_unread(value: object) -> str | None:
    """Return the refusal of a --quantization or --load-format that users often bring."""
    name = _UNREAD.get(value) if isinstance(value, str) else None
    return name and f"jaxllm does not read {name} weights. {OTHER_CHECKPOINT}"


@dataclass(frozen=True, kw_only=True)
class Fp8Scheme:
    name: ClassVar[str] = "FP8"

    block: tuple[int, int] | None = None  # outputs and inputs under one scale; None is whole rows
    # Dynamic scales are for each token or, with blocks, for each block of its inputs.
    activations: Literal["dynamic", "static"] | None = "dynamic"
    input_cap: float | None = None  # on the maximum that a dynamic scale is taken from


@dataclass(frozen=True, kw_only=True)
class GroupScheme:
    """Codes of 4 or 8 bits, with a scale for each group of inputs. Each subclass is a format."""

    element: Literal["int4", "int8", "mxfp4", "nvfp4"]
    group: int | None  # inputs under one scale; None is whole rows
    zero_points: bool = False  # each group has its own, and not the middle code
    # With activation order, a group's inputs are not adjacent. Once the tensors are open, this is
    # a hash of the order, as matrices can be fused only if they have the same one.
    order: str | None = None
    quantizes_inputs: bool = False  # the checkpoint asks for that too, and it is not done

    @property
    def name(self) -> str:
        return self.element.upper()

    @property
    def bits(self) -> int:
        return 8 if self.element == "int8" else 4


UNKNOWN_ORDER = "unknown"  # all that a config can say of an activation order


class AwqScheme(GroupScheme):
    """AutoAWQ's GEMM layout."""


@dataclass(frozen=True, kw_only=True)
class GptqScheme(GroupScheme):
    zeros_less_one: bool = True  # zero points are stored so, except in `gptq_v2`


class PackedIntScheme(GroupScheme):
    """compressed-tensors' `pack-quantized`."""


class Int8Scheme(GroupScheme):
    """compressed-tensors' `int-quantized`."""


class PackedFp4Scheme(GroupScheme):
    """compressed-tensors' `nvfp4-pack-quantized` and `mxfp4-pack-quantized`."""


class ModelOptFp4Scheme(GroupScheme):
    """ModelOpt's NVFP4."""


class Mxfp4Scheme(GroupScheme):
    """MXFP4 in `blocks` and `scales`, as OpenAI publishes it."""


type Scheme = Fp8Scheme | GroupScheme


@dataclass(frozen=True, kw_only=True)
class Quantization:
    """Each module's scheme, by canonical name. All of a layer's experts share one name."""

    method: str  # its `quant_method`
    modules: tuple[str, ...] = ()  # those that are quantized
    usual: Scheme
    exceptions: tuple[tuple[str, Scheme], ...] = ()  # what these take instead, if quantized
    fp8_cache: bool = False  # the checkpoint was calibrated for one, and asks for it
    on_load: bool = False  # the checkpoint is not quantized, and the loader does it

    @property
    def name(self) -> str:
        """The names of its weights' number formats, for messages."""
        return " and ".join(sorted({scheme.name for scheme in self.schemes})) or self.usual.name

    @cached_property
    def schemes(self) -> tuple[Scheme, ...]:
        """The distinct schemes that are in use."""
        return tuple(dict.fromkeys(self._schemes.values()))

    @cached_property
    def group_schemes(self) -> tuple[GroupScheme, ...]:
        return tuple(scheme for scheme in self.schemes if isinstance(scheme, GroupScheme))

    def scheme(self, module: str) -> Scheme | None:
        return self._schemes.get(module)

    def scheme_if_stored(self, module: str) -> Scheme:
        """Return the scheme of a module that is stored quantized, even if the config exempts it."""
        return self._exceptions.get(module, self.usual)

    def with_stored(self, schemes: Mapping[str, Scheme]) -> Self:
        """Return a copy with exactly these modules quantized: tensors outrank the config."""
        each = sorted((self._exceptions | dict(schemes)).items())
        exceptions = tuple((module, scheme) for module, scheme in each if scheme != self.usual)
        return replace(self, modules=tuple(sorted(schemes)), exceptions=exceptions)

    @cached_property
    def _exceptions(self) -> dict[str, Scheme]:
        return dict(self.exceptions)

    @cached_property
    def _schemes(self) -> dict[str, Scheme]:
        return {module: self.scheme_if_stored(module) for module in self.modules}
