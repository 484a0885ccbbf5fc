"""The method `gptq`."""

from itertools import groupby

from jaxllm.config.quantization import UNKNOWN_ORDER, GptqScheme
from jaxllm.config.settings import Settings
from jaxllm.quantization.methods.rules import Rule, group_size, require

MAX_DYNAMIC_RULES = 4096  # some tools write one for each module
_FORMATS = (None, "gptq", "gptq_v2")
_LISTED = "modules_in_block_to_quantize"


def read(settings: Settings) -> list[Rule]:
    dynamic = settings.section("dynamic")
    if len(dynamic.values) > MAX_DYNAMIC_RULES:
        raise settings.invalid("dynamic", f"at most {MAX_DYNAMIC_RULES} rules")
    usual = _scheme(settings)
    rules = [Rule(usual, ())]

    def scheme_of(pattern: str) -> GptqScheme | None:
        if pattern.startswith("-:"):
            return None
        return _scheme(settings.updated(dynamic.section(pattern).values))

    for scheme, patterns in groupby(dynamic.values, scheme_of):
        targets = ("re:" + each.removeprefix("-:").removeprefix("+:") for each in patterns)
        rules.append(Rule(scheme, tuple(targets), "dynamic"))
    return [*rules, Rule(usual, _listed_modules(settings) or ("Linear",), _LISTED)]


def _scheme(settings: Settings) -> GptqScheme:
    require(settings, "GPTQ", bits=(4, 8), checkpoint_format=_FORMATS, format=_FORMATS)
    require(settings, "GPTQ", is_marlin_format=(None, False), pack_dtype=(None, "int32"))
    require(settings, "GPTQ", rotation=(None,))
    group = group_size(settings)
    return GptqScheme(
        element="int8" if settings.get("bits") == 8 else "int4",
        group=group,
        zero_points=not settings.flag("sym", True),
        order=UNKNOWN_ORDER if group and settings.flag("desc_act") else None,
        zeros_less_one=settings.get("checkpoint_format", settings.get("format")) != "gptq_v2",
    )


def _listed_modules(settings: Settings) -> tuple[str, ...]:
    """Return the listed modules as wildcards, since plain names would outrank `dynamic`."""
    if not isinstance(steps := settings.get(_LISTED, []), list):
        raise settings.invalid(_LISTED, "a list")
    names = [name for step in steps for name in (step if isinstance(step, list) else [step])]
    return tuple(f"*{name}" for name in settings.updated({_LISTED: names}).names(_LISTED))
