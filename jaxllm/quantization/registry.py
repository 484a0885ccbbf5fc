"""Selects each weight's format by the paths of its modules."""

from typing import Any

from jaxllm.config.names import TOWER
from jaxllm.config.quantization import Fp8Scheme, Quantization
from jaxllm.parallel.sharding import Axis, Layout
from jaxllm.parallel.weight import Weight, named_weights
from jaxllm.quantization.formats.dense import DENSE
from jaxllm.quantization.formats.fp8 import Fp8Format, Fp8OnLoad
from jaxllm.quantization.interface import DeviceMatrix, WeightFormat

# By the type of a scheme: the format that reads it, and the one that quantizes to it on load.
FORMATS = {Fp8Scheme: Fp8Format}
_ON_LOAD = {Fp8Scheme: Fp8OnLoad}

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
    return format_for(quantization.with_stored(frozenset({module})), module)


def format_of(weight: Weight, names: list[str], layout: Layout) -> WeightFormat:
    """Return the format that a weight runs in. It is dense if its fused parts differ in format."""
    axes = weight.sources[0].axes
    if len(axes) < 2 or _ALWAYS_DENSE.intersection(axes) or names[0].startswith(TOWER):
        return DENSE
    modules = (name.removesuffix(".weight") for name in names)
    first, *others = {format_for(layout.model.quantization, module) for module in modules}
    return DENSE if others else first


def quantize(model: Any, layout: Layout) -> None:
    """Give each weight of an abstract, dense model the device layout of its format, in place."""
    if layout.model.quantization is None:
        return
    layouts: dict[object, DeviceMatrix] = {}  # most layers are alike
    for weight, names in named_weights(model):
        if (format := format_of(weight, names, layout)) is not DENSE:
            if (key := (weight.sources, format)) not in layouts:
                layouts[key] = format.abstract(weight, layout)
            weight.set_value(layouts[key])
