"""Takes the flags in vLLM's table, and answers each with a line in the log or a refusal."""

import json
from argparse import SUPPRESS, ArgumentParser, BooleanOptionalAction, Namespace
from typing import Any

from jaxllm.cli.parser import JSON
from jaxllm.cli.vllm_table import GROUPS, VllmFlag
from jaxllm.progress import log
from jaxllm.types.errors import ConfigError

_UNSET: tuple[Any, ...] = ("", "None", None, {}, [])
_ARGUMENTS: dict[str, dict[str, Any]] = {
    "nothing": {"action": BooleanOptionalAction},
    "word": {"action": "append", "metavar": JSON},  # each dotted key comes as a word of its own
    "words": {"action": "extend", "nargs": "+"},
}


def add(parser: ArgumentParser) -> None:
    for group in GROUPS:
        for flag in group.flags:
            how = _ARGUMENTS[flag.takes]
            parser.add_argument(*flag.option_strings, default=SUPPRESS, help=SUPPRESS, **how)


def taking_several() -> list[str]:
    return [flag.name for group in GROUPS for flag in group.flags if flag.takes == "words"]


def review(args: Namespace) -> None:
    """Log the vLLM flags that are ignored, and name all that are refused in one error.

    No value is repeated, as it may hold a secret.
    """
    given = [(group, flag) for group in GROUPS for flag in group.flags if flag.name in args]
    refusals = [
        f"{flag.option_strings[0]} {_limit(flag)}. {group.reason}"
        for group, flag in given
        if not _is_harmless(flag, getattr(args, flag.name))
    ]
    if refusals:
        raise ConfigError("\n".join(refusals))
    for group, flag in given:
        switched_off = getattr(args, flag.name) is False
        name = (
            flag.option_strings[0].replace("--", "--no-")
            if switched_off
            else flag.option_strings[0]
        )
        reason = "It asks for what jaxllm does anyway." if group.refused else group.reason
        log.info("%s has no effect. %s", name, reason)


def _limit(flag: VllmFlag) -> str:
    allowed = flag.harmless.described
    return f"can only be {allowed}" if allowed else "is not supported"


def _is_harmless(flag: VllmFlag, given: bool | list[str]) -> bool:
    if isinstance(given, bool):
        return flag.harmless.hold(given)
    values = [_value(word) for word in given]
    if not any(isinstance(value, dict) for value in values) and flag.takes == "word":
        values = values[-1:]  # a later flag overrides an earlier one
    return all(value in _UNSET or flag.harmless.hold(value) for value in values)


def _value(word: str) -> Any:
    try:
        return json.loads(word)
    except (ValueError, RecursionError):
        return word
