"""Selects each weight's format by the paths of its modules."""

from typing import Any

from jaxllm.config import quantization as schemes
from jaxllm.config.names import TOWER
from jaxllm.config.quantization import Quantization
from jaxllm.parallel.composite import Concatenated, Gathered
from jaxllm.parallel.sharding import Axis, Layout
from jaxllm.parallel.weight import Source, Weight, named_weights
from jaxllm.quantization.formats.awq import AwqFormat
from jaxllm.quantization.formats.dense import DENSE
from jaxllm.quantization.formats.fp8 import Fp8Format, Fp8OnLoad
from jaxllm.quantization.formats.gptq import GptqFormat
from jaxllm.quantization.formats.int8 import Int8Format
from jaxllm.quantization.formats.int8_on_load import Int8OnLoad
from jaxllm.quantization.formats.modelopt_fp4 import ModelOptFp4Format
from jaxllm.quantization.formats.mxfp4 import Mxfp4Format
from jaxllm.quantization.formats.packed_fp4 import PackedFp4Format
from jaxllm.quantization.formats.packed_int import PackedIntFormat
from jaxllm.quantization.interface import DeviceMatrix, WeightFormat

# By the type of a scheme: the format that reads it, and the one that quantizes to it on load.
FORMATS: dict[type, Any] = {
    schemes.Fp8Scheme: Fp8Format,
    schemes.AwqScheme: AwqFormat,
    schemes.GptqScheme: GptqFormat,
    schemes.PackedIntScheme: PackedIntFormat,
    schemes.Int8Scheme: Int8Format,
    schemes.PackedFp4Scheme: PackedFp4Format,
    schemes.ModelOptFp4Scheme: ModelOptFp4Format,
    schemes.Mxfp4Scheme: Mxfp4Format,
}
_ON_LOAD: dict[type, Any] = {schemes.Fp8Scheme: Fp8OnLoad, schemes.Int8Scheme: Int8OnLoad}

ALIASES = {alias: kind for each in FORMATS.values() for alias, kind in each.aliases.items()}

# Quantizing the embedding, the head or a router costs much accuracy and saves little.
_ALWAYS_DENSE = {Axis.VOCAB, Axis.ROUTES}


def format_for(quantization: Quantization | None, module: str) -> WeightFormat:
    """Return the format that the config gives a module, by its canonical name."""
    if quantization is None or (scheme := quantization.scheme(module)) is None:
        return DENSE
    return (_ON_LOAD if quantization.on_load else FORMATS)[type(scheme)](scheme)


def stored_format(quantization: Quantization | None, module: str) -> WeightFormat:
    """Return the format of a module if it is stored quantized, even where the config exempts it."""
    if quantization is None or quantization.on_load:
        return DENSE
    scheme = quantization.scheme_if_stored(module)
    return FORMATS[type(scheme)](scheme)


def format_of(weight: Weight, names: list[str], layout: Layout) -> WeightFormat:
    """Return the format that a weight of `named_weights` runs in."""
    axes = weight.sources[0].axes
    if len(axes) < 2 or _ALWAYS_DENSE.intersection(axes) or names[0].startswith(TOWER):
        return DENSE
    return format_for(layout.model.quantization, names[0].removesuffix(".weight"))


def quantize(model: Any, layout: Layout) -> None:
    """Give each weight of an abstract, dense model the device layout of its format, in place."""
    if layout.model.quantization is None:
        return
    layouts: dict[object, DeviceMatrix] = {}  # most layers are alike
    for weight, names in named_weights(model):
        formats = tuple(format_of(weight, [name], layout) for name in names)
        if set(formats) == {DENSE}:
            continue
        if (key := (weight.sources, formats)) not in layouts:
            layouts[key] = _abstract(weight, formats, layout)
        weight.set_value(layouts[key])
        if isinstance(layouts[key], Gathered):
            [((*others, inputs), module)] = weight.sources
            weight.set_metadata(sources=(Source((*others, inputs.evenly), module),))


def _abstract(weight: Weight, formats: tuple[WeightFormat, ...], layout: Layout) -> DeviceMatrix:
    if len(set(formats)) == 1:
        return formats[0].abstract(weight, layout)
    parts = [Weight.abstract(layout, source) for source in weight.sources]
    each = zip(formats, parts, strict=True)
    return Concatenated(tuple(format.abstract(part, layout) for format, part in each))
