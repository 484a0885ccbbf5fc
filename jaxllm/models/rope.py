"""RoPE settings, in any of their spellings, turned into frequencies and a context limit."""

import math
import operator
import reprlib

from jaxllm.config.declaring import INT32_MAX
from jaxllm.config.layers import Rope
from jaxllm.config.settings import Settings
from jaxllm.progress import log
from jaxllm.types.errors import ConfigError

# The key under which the settings hold --max-model-len, or None if the user left that open.
MAX_MODEL_LEN = "max_model_len"

_TRAINED = "original_max_position_embeddings"
_PARTIAL_KEYS = ("partial_rotary_factor", "rotary_pct", "rotary_emb_fraction")
_COMMON_KEYS = {"rope_type", "type", "rope_theta", "rope_dim", "use_fope", *_PARTIAL_KEYS}
_KEYS_BY_TYPE = {
    "default": set(),
    "linear": {"factor"},
    "proportional": {"factor"},
    "llama3": {"factor", _TRAINED, "low_freq_factor", "high_freq_factor"},
    "yarn": {
        *("factor", _TRAINED, "beta_fast", "beta_slow", "truncate", "extrapolation_factor"),
        *("attention_factor", "mscale", "mscale_all_dim", "attn_factor", "apply_yarn_scaling"),
    },
    "longrope": {
        *("factor", _TRAINED, "short_factor", "long_factor"),
        *("attention_factor", "short_mscale", "long_mscale"),
    },
}


def read_rope(config: Settings, head_dim: int, default_base: float, *, partial: bool) -> Rope:
    """Return the embedding. If `partial`, it follows `partial_rotary_factor`; else refuses it."""
    rope = config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")
    kind = rope.text("rope_type", rope.get("type", "default"))
    _refuse_other_embeddings(config, rope, head_dim, partial=partial or kind == "proportional")
    dim = _rotary_dim(config, rope, head_dim) if partial and kind != "proportional" else head_dim
    # A `rope_scaling` added by hand to a newer file leaves the base in `rope_parameters`.
    outer_base = config.section("rope_parameters").get("rope_theta", default_base)
    rope = rope.updated(
        {"rope_theta": rope.get("rope_theta", config.get("rope_theta", outer_base))}
    )
    base = rope.positive("rope_theta")
    if base <= 1:
        raise rope.invalid("rope_theta", "above 1")
    plain = [base ** (-2 * pair / dim) for pair in range(dim // 2)]
    positions = config.count("max_position_embeddings", most=INT32_MAX)
    # The top-level value wins, as in transformers and vLLM.
    trained = (rope if config.get(_TRAINED) is None else config).count(
        _TRAINED, positions, most=INT32_MAX
    )
    _warn_of_unread_keys(rope, kind)

    match kind:
        case "default":
            return Rope(frequencies=tuple(plain), max_length=positions)
        case "proportional":  # the whole head has pairs, and the slowest of them stand still
            turning, factor = _rotary_dim(config, rope, head_dim) // 2, _factor(rope, 1.0)
            each = (plain[pair] / factor if pair < turning else 0.0 for pair in range(len(plain)))
            return Rope(frequencies=tuple(each), max_length=positions)
        case "linear":
            factor = _factor(rope)
            slowed, magnitude, limit = [1.0] * len(plain), 1.0, positions * factor
        case "llama3":
            factor = _factor(rope)
            slowed, magnitude, limit = _llama3_ramp(rope, plain, trained), 1.0, positions
        case "yarn":
            factor = _factor(rope, positions / trained)
            slowed = _yarn_ramp(rope, dim, base, trained)
            magnitude, limit = _yarn_magnitude(rope, factor), trained * factor
        case "longrope":
            return _longrope(config, rope, plain, trained, positions)
        case _:
            raise config.unsupported(
                f"RoPE scaling of type {kind!r}",
                "It runs default, linear, llama3, yarn, longrope and proportional.",
            )
    # Each kind blends a frequency with its slowed-down self, by its own weight for each pair.
    frequencies = tuple(
        frequency * (1 - weight + weight / factor)
        for frequency, weight in zip(plain, slowed, strict=True)
    )
    return Rope(frequencies=frequencies, magnitude=magnitude, max_length=int(min(limit, INT32_MAX)))


def split_by_layer_type(config: Settings, sliding_base: float) -> tuple[Settings, Settings]:
    """Return the settings for full layers, and for sliding ones, which `rope_scaling` skips."""
    kinds = config.section("rope_parameters")
    full = kinds.section("full_attention").values
    if not kinds.values.keys() & {"full_attention", "sliding_attention"}:
        full = kinds.values
    full = full | config.section("rope_scaling").values
    sliding = {"rope_theta": sliding_base}
    sliding |= kinds.section("sliding_attention").values
    config = config.updated({_TRAINED: None})  # here transformers and vLLM read only the inner one
    return (
        config.updated({"rope_parameters": full, "rope_scaling": None}),
        config.updated({"rope_parameters": sliding, "rope_scaling": None}),
    )


def _rotary_dim(config: Settings, rope: Settings, head_dim: int) -> int:
    """Return how many elements, at the start of each head, are rotated."""
    key = "partial_rotary_factor"
    outer = config.section("rope_parameters").get(key, config.get(key, 1))
    rope = rope.updated({key: rope.get(key, outer)})
    dim = int(head_dim * min(rope.positive(key), 2))
    if dim % 2 or not 0 < dim <= head_dim:
        raise rope.invalid(
            key, f"at most 1, and give an even number of a head's {head_dim} elements"
        )
    return dim


def _longrope(
    config: Settings, rope: Settings, plain: list[float], trained: int, positions: int
) -> Rope:
    """Choose the short or the long factors once, by --max-model-len, as vLLM does.

    transformers switches as a sequence grows, which would spoil the keys that are already cached.
    """
    if trained < 2:
        raise rope.updated({_TRAINED: trained}).invalid(_TRAINED, "at least 2")
    factors = {kind: rope.get(f"{kind}_factor") for kind in ("short", "long")}
    for kind, each in factors.items():
        fits = isinstance(each, list) and len(each) == len(plain)
        if not fits or not all(type(one) in (int, float) and 1e-6 < one < 1e6 for one in each):
            raise rope.invalid(f"{kind}_factor", f"a list of {len(plain)} positive numbers")
    kind = "long" if config.get(MAX_MODEL_LEN, trained) > trained else "short"
    growth = max(1.0, rope.positive("factor", positions / trained))
    magnitude = math.sqrt(1 + math.log(growth) / math.log(trained))
    return Rope(
        frequencies=tuple(map(operator.truediv, plain, factors[kind])),
        magnitude=rope.positive(f"{kind}_mscale", rope.positive("attention_factor", magnitude)),
        max_length=positions,
        default_length=min(trained, positions),
    )


def _refuse_other_embeddings(
    config: Settings, rope: Settings, head_dim: int, *, partial: bool
) -> None:
    way_out = "Use another model."
    if any(isinstance(value, dict) for value in rope.values.values()):
        raise config.unsupported("RoPE settings that differ by layer", way_out)
    for key, whole in (dict.fromkeys(_PARTIAL_KEYS, 1) | {"rope_dim": head_dim}).items():
        is_read = partial and key == "partial_rotary_factor"
        if not is_read and rope.get(key, config.get(key, whole)) != whole:
            raise config.unsupported(f"a partial rotary embedding ({key})", way_out)
    if rope.get("use_fope"):
        raise config.unsupported("a Fourier position embedding (use_fope)", way_out)


def _warn_of_unread_keys(rope: Settings, kind: str) -> None:
    if kind not in _KEYS_BY_TYPE:
        return
    read = _COMMON_KEYS | _KEYS_BY_TYPE[kind]
    if rope.get("type", kind) != kind:
        read.remove("type")
    if unread := [key for key in rope.values if key not in read and rope.get(key) is not None]:
        log.warning(
            "%s: these RoPE settings have no effect with the type %r: %s.",
            *(rope.file, kind, reprlib.repr(unread)[1:-1]),
        )


def _factor(rope: Settings, default: float | None = None) -> float:
    factor = rope.positive("factor", default)
    if factor < 1:
        raise rope.invalid("factor", "at least 1 for RoPE scaling")
    return factor


def _ramp(value: float, start: float, end: float) -> float:
    """Return 0 up to `start`, 1 from `end` on, and a straight line between them."""
    if start == end:
        return float(value > start)
    return min(max((value - start) / (end - start), 0.0), 1.0)


def _llama3_ramp(rope: Settings, frequencies: list[float], trained: int) -> list[float]:
    low, high = rope.positive("low_freq_factor"), rope.positive("high_freq_factor")
    if high < low:
        raise rope.invalid("high_freq_factor", f"at least low_freq_factor ({low})")
    return [1 - _ramp(trained * frequency / math.tau, low, high) for frequency in frequencies]


def _yarn_ramp(rope: Settings, head_dim: int, base: float, trained: int) -> list[float]:
    def pair_that_turns(times: float) -> float:
        return head_dim * (math.log(trained / math.tau) - math.log(times)) / (2 * math.log(base))

    first = pair_that_turns(rope.positive("beta_fast", 32))
    last = pair_that_turns(rope.positive("beta_slow", 1))
    if rope.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, head_dim - 1)
    kept = rope.get("extrapolation_factor", 1)  # how much of its own frequency a fast pair keeps
    if type(kept) not in (int, float) or not 0 <= kept <= 1:
        raise rope.invalid("extrapolation_factor", "a number from 0 to 1")
    return [1 - kept * (1 - _ramp(pair, first, last)) for pair in range(head_dim // 2)]


def _yarn_magnitude(rope: Settings, factor: float) -> float:
    """Return YaRN's attention factor. transformers and vLLM each read their own keys for it."""

    def growth(weight: float) -> float:
        return 0.1 * weight * math.log(factor) + 1

    default = growth(1)
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        default = growth(rope.positive("mscale")) / growth(rope.positive("mscale_all_dim"))
    in_transformers = rope.positive("attention_factor", default)
    grows = rope.flag("apply_yarn_scaling", True)
    in_vllm = rope.positive("attn_factor", 1) * (growth(1) if grows else 1)
    if in_vllm == growth(1):
        return in_transformers
    if in_transformers != growth(1) and not math.isclose(in_transformers, in_vllm, rel_tol=1e-3):
        raise ConfigError(
            f"{rope.file} gives YaRN two magnitudes: {in_transformers:.4g} by attention_factor or "
            f"mscale, and {in_vllm:.4g} by attn_factor or apply_yarn_scaling. Keep the one that "
            "the model was trained with, in the file or with --hf-overrides."
        )
    return in_vllm
