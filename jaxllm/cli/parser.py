"""An argument parser that takes flags in all the forms that vLLM's does."""

import argparse
import difflib
import json
import sys
from collections.abc import Iterable, Iterator
from typing import Any, NoReturn

from jaxllm.types.errors import JaxllmError

JSON = "JSON"  # the metavar of a flag whose keys can also be set one by one


class UsageError(JaxllmError):
    """The command line is wrong."""


def explain_joined(flag: str) -> str:
    """Return the error for a flag and its value in one word, such as `"--port 80"`."""
    return (
        f"{flag} shares its word with a space. A flag and its value are two words, or joined by ="
    )


class Parser(argparse.ArgumentParser):
    """Adds underscores and dotted keys to argparse's forms, and raises one short error."""

    def parse_known_args(
        self, args: Iterable[str] | None = None, namespace: Any = None
    ) -> tuple[Any, list[str]]:
        words = list(sys.argv[1:] if args is None else args)
        end = words.index("--") if "--" in words else len(words)
        words[:end] = map(self._in_full, self._without_dots(iter(words[:end])))
        namespace, extras = super().parse_known_args(words, namespace)
        if extras:
            self.error(self._explain(extras))
        return namespace, extras

    def flag_named(self, key: str) -> tuple[str, argparse.Action]:
        """Return the flag that a config file's key stands for, with dotted keys, and its action."""
        name, dot, keys = key.partition(".")
        flag = self._in_full(f"--{name.lstrip('-')}")
        action = self._option_string_actions.get(flag)
        if action is None or action.dest == "help":
            self.error(self._explain([flag]))
        return flag + dot + keys, action

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message.rstrip('.')}. See `{self.prog} --help`.")

    def _without_dots(self, words: Iterator[str]) -> Iterator[str]:
        """Rewrite `--flag.a.b 1` as `--flag={"a": {"b": 1}}`. `--flag.a+ x,y` adds to a list."""
        lists: dict[str, list[str]] = {}
        for word in words:
            name, equals, text = word.partition("=")
            flag, *keys = name.split(".")
            action = self._option_string_actions.get(self._in_full(flag)) if keys else None
            if action is None or action.metavar != JSON:
                yield word
                continue
            if not equals and (text := next(words, "--")).startswith("--"):
                self.error(f"{name} needs a value")
            try:
                value = json.loads({"True": "true", "False": "false"}.get(text, text))
            except (ValueError, RecursionError):
                value = text
            if keys[-1].endswith("+"):
                lists[name] = [*lists.get(name, ()), *text.split(",")]
                keys[-1], value = keys[-1][:-1], lists[name]
            for key in reversed(keys):
                value = {key: value}
            yield f"{flag}={json.dumps(value)}"

    def _in_full(self, word: str) -> str:
        """Expand a flag's abbreviation and underscores. Other words, and values, are kept."""
        name, equals, value = word.partition("=")
        if not name.startswith("--") or name == "--" or self._subparsers:
            return word
        if name == "--help":  # vLLM's --help=all
            return name
        dashed, actions = name.replace("_", "-"), self._option_string_actions
        matches = [dashed] if dashed in actions else [f for f in actions if f.startswith(dashed)]
        # A flag that help leaves out never makes an abbreviation of a listed one ambiguous.
        matches = [f for f in matches if actions[f].help != argparse.SUPPRESS] or matches
        if len(matches) > 1:  # argparse would quote the value, which may be an API key
            self.error(f"ambiguous flag: {name} could be {', '.join(matches)}")
        return matches[0] + equals + value if matches else word

    def _explain(self, extras: list[str]) -> str:
        # An unknown flag's value takes a positional's place, so the flag is the cause.
        word = next((word for word in extras if word.lstrip().startswith("-")), None)
        if word is None and extras[0].lower() in ("true", "false"):
            return f"unexpected argument {extras[0]!r}; a switch is --FLAG or --no-FLAG, alone"
        if word is None:
            return f"unexpected argument {extras[0]!r}; text with spaces needs quotes"
        name = word.partition("=")[0].split()[0]  # the rest may be an API key
        if name in self._option_string_actions and name != word.partition("=")[0]:
            return explain_joined(name)
        close = difflib.get_close_matches(name, self._option_string_actions, n=1, cutoff=0.8)
        return f"unknown flag {name!r}" + "".join(f" (did you mean {flag}?)" for flag in close)
