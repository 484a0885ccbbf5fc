"""Flags, made from the declarations of engine options, server options and sampling settings."""

import json
import re
from argparse import (
    SUPPRESS,
    Action,
    ArgumentParser,
    ArgumentTypeError,
    BooleanOptionalAction,
    Namespace,
)
from collections.abc import Callable, Sequence
from dataclasses import Field, dataclass, fields, replace
from fractions import Fraction
from typing import Any, get_args

from jaxllm.cli.flags import lora_modules
from jaxllm.cli.parser import JSON
from jaxllm.config.declaring import option_fields
from jaxllm.config.options import FIT_MEMORY, EngineOptions
from jaxllm.config.quantization import why_unread
from jaxllm.server.options import ServerOptions
from jaxllm.types.sampling import SamplingParams

_SIZES = ("max_model_len", "max_num_batched_tokens")
# Helm writes a large number with an exponent.
_SIZE = r"([-+]?\d(?:_?\d){0,17}(?:\.\d{1,9})?(?:[eE]\+?\d\d?)?)([kKmM]?)"
_METAVARS = {int: "N", float: "X", str: "TEXT", dict: JSON, list: "NAME", tuple: "NAME"}


@dataclass(frozen=True, kw_only=True)
class Flag:
    name: str  # as in Python
    help: str
    default: Any
    value: str | None  # how help shows its value; None for a switch
    parse: Callable[[str], Any]
    choices: Sequence[str | None] | None = None
    short: str | None = None
    opposite: str | None = None  # another way to turn a switch off
    repeatable: bool = False  # `parse` gives a list, and the lists add up
    several: bool = False  # takes all the words up to the next flag
    may_be_bare: bool = False  # its value is then None

    @property
    def option_strings(self) -> list[str]:
        return ["--" + self.name.replace("_", "-"), *([self.short] if self.short else [])]

    @property
    def shown_default(self) -> str:
        if self.value is None:
            return "on" if self.default else "off"
        if isinstance(self.default, tuple):
            return " ".join(self.default)
        return "" if self.default is None else str(self.default)


def engine_flags() -> list[Flag]:
    flags = _declared(EngineOptions)
    for name in _SIZES:
        flags[name] = _amend(flags[name], "`8k` is 8,000 and `8K` is 8,192.", parse=_or_none(_size))
    length = "max_model_len"
    flags[length] = _amend(flags[length], "`auto` is -1.", parse=_or_none(_length))
    limits = "limit_mm_per_prompt"
    flags[limits] = _amend(flags[limits], "`image=4` works too.", parse=_or_none(_limits))
    flags["quantization"] = replace(flags["quantization"], parse=_or_none(_weight_format))
    flags["load_format"] = replace(flags["load_format"], parse=_weight_format)
    return list(flags.values())


def served_engine_flags() -> list[Flag]:
    """Return the engine's flags without those about logs, which the server declares itself."""
    return [flag for flag in engine_flags() if not flag.name.startswith("disable_log_")]


def server_flags() -> list[Flag]:
    flags = _declared(ServerOptions)
    flags["lora_modules"] = _amend(
        flags["lora_modules"],
        f"Give several, each as `NAME=PATH` or as `{lora_modules.JSON_FORM}`.",
        value="NAME=PATH",
        parse=lora_modules.parse,
    )
    for name in ("api_key", "admin_key"):
        flags[name] = replace(flags[name], value="KEY")
    for name in ("allowed_origins", "allowed_methods", "allowed_headers"):
        flags[name] = _amend(flags[name], "A JSON list, or several words.", parse=_words)
    flags["enable_log_requests"] = _amend(
        flags["enable_log_requests"],
        "`--disable-log-requests` is the opposite.",
        opposite="--disable-log-requests",
    )
    return list(flags.values())


def sampling_flags() -> list[Flag]:
    """Return a flag for each sampling parameter but `seed`, which is an engine flag."""
    flags = {each.name: _from_field(each) for each in fields(SamplingParams)}
    del flags["seed"]

    def amend(name: str, note: str, **changes: Any) -> None:
        flags[name] = _amend(flags[name], note, **changes)

    amend("max_tokens", "By default, as many as the context has room for.", default=None)
    amend("stop", "Repeat the flag for several.", parse=_one_word, repeatable=True)
    amend("stop_token_ids", "Such as `2,7`.", value="IDS", parse=_token_ids, repeatable=True)
    amend("allowed_token_ids", "Such as `2,7`.", value="IDS", parse=_token_ids, repeatable=True)
    amend("bad_words", "Repeat the flag for several.", parse=_one_word, repeatable=True)
    amend("logit_bias", 'Such as `{"42": -5}`.', value=JSON, parse=_json)
    amend("structured_outputs", 'Such as `{"choice": ["yes", "no"]}`.', value=JSON, parse=_json)
    return list(flags.values())


def add(parser: ArgumentParser, title: str, flags: Sequence[Flag], note: str | None = None) -> None:
    """Add a group of flags. One that is not given stays out of the namespace, with no default."""
    group = parser.add_argument_group(title, note)
    for flag in flags:
        default = f" (default: {flag.shown_default})" if flag.shown_default else ""
        how: dict[str, Any] = {"action": BooleanOptionalAction}
        if flag.value is not None:
            how = {"type": flag.parse, "choices": flag.choices, "metavar": flag.value}
            how["action"] = _AddUp if flag.repeatable else _Merge if flag.value == JSON else "store"
            how["nargs"] = "+" if flag.several else "?" if flag.may_be_bare else None
        text = (flag.help + default).replace("%", "%%")
        group.add_argument(*flag.option_strings, default=SUPPRESS, help=text, **how)
        if flag.opposite:
            hidden: dict[str, Any] = {"default": SUPPRESS, "help": SUPPRESS}
            group.add_argument(flag.opposite, dest=flag.name, action="store_false", **hidden)
            twice = flag.opposite.replace("--", "--no-")
            group.add_argument(twice, dest=flag.name, action="store_true", **hidden)


def given(args: Namespace, flags: Sequence[Flag]) -> dict[str, Any]:
    return {flag.name: getattr(args, flag.name) for flag in flags if flag.name in args}


def engine_options(args: Namespace) -> EngineOptions:
    return EngineOptions(**given(args, engine_flags()))


class _AddUp(Action):
    def __call__(
        self, parser: ArgumentParser, args: Namespace, parsed: Any, flag: str | None = None
    ) -> None:
        for values in parsed if self.nargs else [parsed]:
            vars(args).setdefault(self.dest, []).extend(values)


class _Merge(Action):
    def __call__(
        self, parser: ArgumentParser, args: Namespace, parsed: Any, flag: str | None = None
    ) -> None:
        setattr(args, self.dest, _merged(getattr(args, self.dest, None), parsed))


def _merged(old: Any, new: Any) -> Any:
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return new
    return old | {key: _merged(old.get(key), value) for key, value in new.items()}


def _declared(options: type) -> dict[str, Flag]:
    flags = {}
    for option in option_fields(options):
        several, choices = option.type in (list, tuple), option.choices
        parse = _one_word if several else _json if option.type is dict else option.type
        flags[option.name] = Flag(
            name=option.name,
            help=option.help,
            default=option.default,
            value="{" + ",".join(choices) + "}" if choices else _METAVARS.get(option.type),
            parse=_or_none(parse) if option.default is None and not several else parse,
            choices=choices and (*choices, *[None] * (option.default is None)),
            short=option.short,
            repeatable=several,
            several=several,
        )
    return flags


def _from_field(field: Field[Any]) -> Flag:
    kind = (get_args(field.type) or (field.type,))[0]  # of `int | None`, int
    return Flag(
        name=field.name,
        help=field.metadata["help"],
        default=field.default,
        value=_METAVARS.get(kind),
        parse=kind,
    )


def _amend(flag: Flag, note: str, **changes: Any) -> Flag:
    return replace(flag, help=f"{flag.help} {note}", **changes)


def _or_none(parse: Callable[[str], Any]) -> Callable[[str], Any]:
    """Wrap a parser to read `None` and "", as from an unset variable, as None, like vLLM."""

    def optional(text: str) -> Any:
        return None if text in ("", "None") else parse(text)

    optional.__name__ = parse.__name__  # argparse's errors name the type by it
    return optional


def _one_word(text: str) -> list[str]:
    return [text]


def _words(text: str) -> list[str]:
    if not text.lstrip().startswith("["):
        return [text]
    words = _json(text)
    if not all(isinstance(word, str) for word in words):
        raise ArgumentTypeError(f"{text!r} is not a list of strings")
    return list(words)


def _weight_format(text: str) -> str:
    if reason := why_unread(text):
        raise ArgumentTypeError(reason)
    return text


def _size(text: str) -> int:
    match = re.fullmatch(_SIZE, text.strip())
    if match:
        unit = {"": 1, "k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}[match[2]]
        size = Fraction(match[1]) * unit
        if size.is_integer():
            return int(size)
    raise ArgumentTypeError(f"{text!r} is not a whole number, such as 8192, 8K or 25.6k")


def _length(text: str) -> int:
    return FIT_MEMORY if text.strip().lower() == "auto" else _size(text)


def _token_ids(text: str) -> list[int]:
    try:
        return [int(word) for word in text.strip("[]").replace(",", " ").split()]
    except ValueError:
        raise ArgumentTypeError(f"{text!r} is not a list of token ids, such as 2,7") from None


def _limits(text: str) -> Any:
    """Parse --limit-mm-per-prompt: JSON, or vLLM's older `image=4,video=0`."""
    pairs = [re.fullmatch(r"\s*(\w+)=(-?\d{1,18})\s*", pair) for pair in text.split(",")]
    return {pair[1]: int(pair[2]) for pair in pairs if pair} if all(pairs) else _json(text)


def _json(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ArgumentTypeError(f"the value is not JSON ({error})") from None
