"""The lists by which a quantization config takes modules in or leaves them out."""

import fnmatch
import re
from collections.abc import Callable, Iterable
from enum import IntEnum
from functools import cache

from jaxllm.config.names import Names
from jaxllm.config.patterns import Patterns

_FUSED = ("gate_proj", "up_proj")  # in a stack of experts


class Match(IntEnum):
    """How a list names a module. Where two lists do, the higher match wins."""

    NONE = 0
    CLASS = 1
    PATTERN = 2
    NAME = 3


class ModuleList:
    """One list of modules, such as `targets` or `ignore`.

    Entries are names or their last parts, class names, wildcards, or `re:` and a pattern. With
    `parents`, naming a module also names what is inside it.
    """

    def __init__(
        self, entries: Iterable[str], key: str, names: Names, patterns: Patterns, *, parents: bool
    ) -> None:
        self._names, self._parents = names, parents
        self._entries = set(entries)
        expressions = {entry for entry in self._entries if entry.startswith("re:")}
        self._patterns: list[Callable[[str], object]] = [
            patterns.compile(entry[3:], key) for entry in sorted(expressions)
        ]
        # Lists have hundreds of these. As one expression they are quick, and cannot backtrack.
        wildcards = [
            fnmatch.translate(entry + inside)
            for entry in self._entries - expressions
            if "*" in entry
            for inside in ["", ".*"][: 1 + parents]
        ]
        self._patterns += [re.compile("|".join(wildcards)).match] if wildcards else []
        self._match_name = cache(self._uncached_match)
        self._expert_class = any(entry.isalnum() and "Experts" in entry for entry in self._entries)

    def match(self, module: str) -> Match:
        parent, _, projection = module.rpartition(".")
        is_expert = parent.endswith(".experts")
        if match := self._match_names(self._own_names(module)):
            return match
        # `re:.*up_proj` is not meant for the gate, though it matches a fused `gate_up_proj`.
        others = (self._own_names(f"{parent}.{each}") for each in _FUSED if projection in _FUSED)
        if is_expert and not any(map(self._match_names, others)):
            fused = f"{parent}.{'gate_up_proj' if projection in _FUSED else projection}"
            stacks = {*self._names.spelled(fused), *self._names.spelled(parent)}
            if match := self._match_names(stacks):
                return match
        kind = "Embedding" if projection == "embed_tokens" else "Linear"
        has_class = kind in self._entries or (self._expert_class and is_expert)
        return Match.CLASS if has_class else Match.NONE

    def _match_names(self, names: set[str]) -> Match:
        return max(map(self._match_name, names))

    def _uncached_match(self, name: str) -> Match:
        if not self._entries.isdisjoint(self._short_names(name)):
            return Match.NAME
        return Match.PATTERN if any(matches(name) for matches in self._patterns) else Match.NONE

    def _own_names(self, module: str) -> set[str]:
        """Return its names. A quantizer that unstacks experts may rename only their parent."""
        parent, _, projection = module.rpartition(".")
        unstacked = self._names.spelled(parent, expert=0) if parent.endswith(".experts") else ()
        return {*self._names.spelled(module, 0), *(f"{each}.{projection}" for each in unstacked)}

    def _short_names(self, name: str) -> set[str]:
        parts = name.split(".")
        ends = range(1, len(parts) + 1) if self._parents else [len(parts)]
        return {".".join(parts[start:end]) for end in ends for start in range(end)}
