"""Reads a Mamba-2 layer from config.json, under the keys that a family has for it."""

import math
from typing import NamedTuple

from jaxllm.config.layers import RMSNorm
from jaxllm.config.mamba import Mamba2
from jaxllm.config.settings import Settings
from jaxllm.models.family import MAX_COUNT

MAX_DIM, MAX_TAPS = 256, 16  # a kernel holds a head's matrix in registers
_INFINITY = {"__float__": "Infinity"}  # as transformers 5 writes it


class MambaKeys(NamedTuple):
    num_heads: str
    head_dim: str
    groups: str
    state_dim: str
    taps: str
    bias: str
    conv_bias: str


def read_mamba(config: Settings, keys: MambaKeys, norm: RMSNorm) -> Mamba2:
    heads, groups = (config.count(key, most=MAX_COUNT) for key in (keys.num_heads, keys.groups))
    if heads % groups:
        raise config.invalid(keys.groups, f"a divisor of {keys.num_heads} ({heads})")
    return Mamba2(
        num_heads=heads,
        head_dim=config.count(keys.head_dim, most=MAX_DIM),
        groups=groups,
        state_dim=config.count(keys.state_dim, most=MAX_DIM),
        taps=config.count(keys.taps, 4, least=2, most=MAX_TAPS),
        norm=norm,
        bias=config.flag(keys.bias),
        conv_bias=config.flag(keys.conv_bias, True),
        step_limits=_step_limits(config),
        rope=None,
    )


def _step_limits(config: Settings) -> tuple[float, float]:
    given = config.get("time_step_limit", [0, math.inf])
    match [math.inf if end == _INFINITY else end for end in given] if type(given) is list else None:
        case [int() | float() as least, int() | float() as most] if 0 <= least < min(most, 1e30):
            return float(least), float(most) if most < 1e30 else math.inf
    raise config.invalid("time_step_limit", "the least step and a greater one, such as [0, 100]")
