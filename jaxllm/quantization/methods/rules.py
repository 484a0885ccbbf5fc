"""What the reader of a `quant_method` returns, and the checks that readers share."""

import reprlib
from typing import Any, NamedTuple

from jaxllm.config.quantization import OTHER_CHECKPOINT, Scheme
from jaxllm.config.settings import Settings
from jaxllm.types.errors import ConfigError

MAX_RULES = 256
MAX_BLOCK = 1 << 16
GROUP_MULTIPLE = 16  # the kernels take no smaller group


class Rule(NamedTuple):
    """Gives a scheme to some modules. The closest match wins, and then the first."""

    scheme: Scheme | None  # None exempts them. The first rule has one, which is the usual scheme.
    targets: tuple[str, ...] = ("Linear",)  # the entries of a `ModuleList`
    key: str = "targets"  # where the config has those, for messages


def group_size(settings: Settings, key: str = "group_size") -> int | None:
    """Return the number of inputs under one scale, or None for whole rows."""
    size = settings.count(key, least=-1, most=MAX_BLOCK)
    if size != -1 and (size == 0 or size % GROUP_MULTIPLE):
        raise refusal(settings, f"{key} {size}, which is no multiple of {GROUP_MULTIPLE}")
    return None if size == -1 else size


def require(settings: Settings, what: str, **allowed: tuple[Any, ...]) -> None:
    """Refuse the config unless each key has one of its allowed values."""
    for key, values in allowed.items():
        if settings.get(key) not in values:
            raise refusal(settings, f"{what} with {key} {reprlib.repr(settings.get(key))}")


def refusal(settings: Settings, detail: str) -> ConfigError:
    return settings.unsupported(f"a quantized checkpoint ({detail})", OTHER_CHECKPOINT)
