"""M-RoPE: RoPE whose frequencies are shared out among a token's time, row and column."""

from collections.abc import Callable
from dataclasses import replace

from jaxllm.config.layers import Attention
from jaxllm.config.model import ModelConfig
from jaxllm.config.settings import Settings


def with_mrope(
    parse: Callable[[Settings], ModelConfig],
    config: Settings,
    default_sections: list[int],
    *,
    interleaved: bool,
    base: float = 10_000,
) -> ModelConfig:
    """Parse a model as if it had plain RoPE, whose default base is `base`, and add the axes."""
    sections = config.updated({"mrope_section": default_sections})
    for key in ("rope_parameters", "rope_scaling"):
        if (rope := config.section(key)).values:
            sections = rope if rope.get("mrope_section") else sections
            plain = {name: "default" for name in ("type", "rope_type") if rope.get(name) == "mrope"}
            unread = dict.fromkeys(("mrope_section", "mrope_interleaved"))
            config = config.updated({key: rope.values | plain | unread})
    base = config.section("rope_parameters").get("rope_theta", base)
    model = parse(config.updated({"rope_theta": config.get("rope_theta", base)}))
    [pairs] = {len(each.rope.frequencies) for each in model.specs(Attention) if each.rope}
    counts = sections.integers("mrope_section")
    if len(counts) != 3 or min(counts) < 0 or not (interleaved or sum(counts) == pairs):
        raise sections.invalid("mrope_section", f"three counts that add up to {pairs}")
    if interleaved:  # rows and columns take their turns while they last, and time has the rest
        axes = [pair % 3 if pair < 3 * counts[pair % 3] else 0 for pair in range(pairs)]
    else:
        axes = [axis for axis, count in enumerate(counts) for _ in range(count)]
    return replace(model, rope_axes=tuple(axes))
