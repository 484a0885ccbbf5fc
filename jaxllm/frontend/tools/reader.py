"""Lets a parser read text that is still arriving as if it were all there.

A parser is a generator that yields when it has to wait. It cannot see where the text was cut, so
its result cannot depend on that. It goes back only over a call in the reasoning, so its time is
linear.
"""

import re
from collections.abc import Callable, Generator, Iterable

type Reading[T] = Generator[None, None, T]
type Sink = Callable[[str], object]

SPACE = re.compile(r"[ \t\r\n]*")


class Malformed(Exception):
    """The text does not go on as the format says."""


def expect(condition: object) -> None:
    if not condition:
        raise Malformed


class Reader:
    """A cursor over arriving text.

    Text that is read without a sink is held, since it is content if it turns out to be no call.
    """

    __slots__ = ("_at", "_ended", "_held", "_text", "ended_in_arguments", "hit_limit")

    def __init__(self) -> None:
        self._text = ""
        self._at = 0
        self._ended = False
        self._held: list[str] = []
        self.hit_limit = False  # the text ended only because it may have no more tokens
        self.ended_in_arguments = False

    def add(self, text: str, finish_reason: str | None) -> None:
        self._text = self._text[self._at :] + text
        self._at = 0
        self._ended = finish_reason is not None
        self.hit_limit = finish_reason == "length"

    def release(self) -> str:
        """Return the held text, and stop holding it."""
        held = "".join(self._held)
        self._held.clear()
        return held

    def rewind(self, mark: int, keep: int = 0) -> None:
        """Read again all that has been held since the mark, but its first `keep` characters."""
        read = self.since(mark)
        self._held[mark:], again = [read[:keep]], read[keep:]
        if len(again) <= self._at:
            self._at -= len(again)
        else:
            self._text, self._at = again + self._text[self._at :], 0

    def mark(self) -> int:
        return len(self._held)

    def since(self, mark: int) -> str:
        return "".join(self._held[mark:])

    def peek(self) -> Reading[str]:
        """Return the next character without consuming it, or "" at the end."""
        while self._at == len(self._text) and not self._ended:
            yield
        return self._text[self._at : self._at + 1]

    def next(self, sink: Sink | None = None) -> Reading[str]:
        character = yield from self.peek()
        self._advance(character, sink)
        return character

    def sees(self, literals: Iterable[str]) -> Reading[str]:
        """Return the first of the literals that comes next, without consuming it, or ""."""
        for literal in literals:
            while (ahead := self._text[self._at : self._at + len(literal)]) != literal:
                if self._ended or not literal.startswith(ahead):
                    break
                yield
            else:
                return literal
        return ""

    def take(self, *literals: str) -> Reading[str]:
        literal = yield from self.sees(literals)
        self._advance(literal, None)
        return literal

    def take_after_space(self, *literals: str) -> Reading[str]:
        yield from self.stream(SPACE)
        return (yield from self.take(*literals))

    def take_cut_off(self, literals: Iterable[str]) -> str:
        """Consume the start of a literal if the text ends with it.

        Use it once `take` has failed.
        """
        for literal in literals:
            rest = self._text[self._at : self._at + len(literal)]
            if self._ended and literal.startswith(rest):
                self._advance(rest, None)
                return rest
        return ""

    def stream(self, characters: re.Pattern[str], sink: Sink | None = None) -> Reading[None]:
        """Pass on a run of characters as they come. The pattern is a repeated class: `[...]*`."""
        while True:
            if run := characters.match(self._text, self._at):
                self._advance(run[0], sink)
            if self._at < len(self._text) or self._ended:
                return
            yield

    def word(self, characters: re.Pattern[str]) -> Reading[str]:
        start = self.mark()
        yield from self.stream(characters)
        return self.since(start)

    def until(self, markers: tuple[str, ...], sink: Sink | None) -> Reading[str]:
        """Pass on the text before the next marker. Returns that, unread, or nothing at the end."""
        starts = re.escape("".join(marker[0] for marker in markers))
        plain = re.compile(f"[^{starts}]*" if markers else "(?s).*")
        while True:
            yield from self.stream(plain, sink)
            if marker := (yield from self.sees(markers)):
                return marker
            if not (yield from self.next(sink)):
                return ""

    def _advance(self, text: str, sink: Sink | None) -> None:
        if text:
            self._at += len(text)
            (sink or self._held.append)(text)
