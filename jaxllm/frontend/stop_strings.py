"""Finds stop strings in text that arrives in pieces."""

from bisect import bisect_left
from collections.abc import Iterable


class StopStrings:
    """Passes one answer's text through, holding back only what may be the start of a stop."""

    __slots__ = ("_include", "_stops", "_tail", "found")

    def __init__(self, stops: Iterable[str], *, include_in_output: bool) -> None:
        self._stops = sorted(stops)
        self._include = include_in_output
        self._tail = ""  # the longest end of the text that a stop string starts with
        self.found: str | None = None

    def add(self, piece: str, *, may_stop: bool) -> str:
        """Return the text that is now safe to show, and set `found` if a stop string ends in it."""
        seen = len(self._tail)
        text = self._tail + piece
        if may_stop and (match := self._first_match(text, seen)):
            end, start, self.found = match
            self._tail = ""
            return text[seen:end] if self._include else text[:start]
        safe = 0
        while safe < len(text) and not self._starts_a_stop(text[safe:]):
            safe += 1
        self._tail = text[safe:]
        return piece if self._include else text[:safe]

    def finish(self) -> str:
        """Return the text that was held back for a stop string that never came."""
        return "" if self._include else self._tail

    def _first_match(self, text: str, seen: int) -> tuple[int, int, str] | None:
        """Return the end, start and text of the stop string that ends first, if any."""
        matches = [
            (start + len(stop), start, stop)
            for stop in self._stops
            if stop in text and (start := text.find(stop, max(0, seen - len(stop) + 1))) >= 0
        ]
        return min(matches) if matches else None

    def _starts_a_stop(self, text: str) -> bool:
        index = bisect_left(self._stops, text)
        return index < len(self._stops) and self._stops[index].startswith(text)
