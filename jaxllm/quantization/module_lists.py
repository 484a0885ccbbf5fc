"""The lists by which a quantization config takes modules in or leaves them out."""

import fnmatch
from enum import IntEnum

from jaxllm.config.names import Names
from jaxllm.config.patterns import Patterns
from jaxllm.config.settings import Settings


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
        self, settings: Settings, key: str, names: Names, patterns: Patterns, *, parents: bool
    ) -> None:
        self._names, self._parents = names, parents
        self._entries = set(settings.names(key))
        self._patterns = [
            patterns.compile(
                entry[3:] if entry.startswith("re:") else fnmatch.translate(entry), key
            )
            for entry in sorted(self._entries)
            if entry.startswith("re:") or "*" in entry
        ]
        self._expert_class = any(entry.isalnum() and "Experts" in entry for entry in self._entries)

    def match(self, module: str) -> Match:
        names = self._stored_names(module)
        if any(not self._entries.isdisjoint(self._short_names(name)) for name in names):
            return Match.NAME
        if any(matches(name) for matches in self._patterns for name in names):
            return Match.PATTERN
        if "Linear" in self._entries or (self._expert_class and ".experts." in module):
            return Match.CLASS
        return Match.NONE

    def _stored_names(self, module: str) -> set[str]:
        names = set(self._names.spelled(module, expert=0))
        experts, dot, projection = module.rpartition(".")
        if experts.endswith(".experts"):
            fused = experts + dot + ("down_proj" if projection == "down_proj" else "gate_up_proj")
            names.update(self._names.spelled(fused), self._names.spelled(experts))
        return names

    def _short_names(self, name: str) -> set[str]:
        parts = name.split(".")
        ends = range(1, len(parts) + 1) if self._parents else [len(parts)]
        return {".".join(parts[start:end]) for end in ends for start in range(end)}
