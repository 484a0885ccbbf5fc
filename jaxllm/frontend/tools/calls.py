"""What the formats of tool calls have in common."""

import secrets
from collections.abc import Callable, Container, Mapping
from contextlib import suppress
from dataclasses import dataclass

from jaxllm.frontend.grammars.strict_calls import CallShape
from jaxllm.frontend.tools.definitions import Tool
from jaxllm.frontend.tools.reader import Malformed, Reader, Reading, expect
from jaxllm.frontend.tools.writer import Writer


@dataclass(slots=True)
class Calls:
    """The reader, writer and state with which a `Syntax` parses tool calls."""

    reader: Reader
    writer: Writer
    markers: tuple[str, ...]
    tools: Mapping[str, Tool]
    # With no marker before it, only the name of a tool tells a call from other JSON or code.
    only_names: Container[str] | None
    allowed: Container[str] | None = None
    in_call: bool = False
    in_arguments: bool = False

    def check_name(self, name: str) -> None:
        expect(name if self.only_names is None else name in self.only_names)
        expect(self.allowed is None or name in self.allowed)

    def begin(self, name: str) -> None:
        """Commit to a call: the client is told of it, so its text cannot become content again."""
        self.check_name(name)
        self.reader.release()
        self.writer.call(name)
        self.in_call = self.in_arguments = True

    def arguments(self, text: str) -> None:
        """Write `text` as arguments, in place of all that the reader holds."""
        self.reader.release()
        self.writer.arguments(text)

    def end(self) -> None:
        self.reader.release()
        self.in_call = self.in_arguments = False


class _Begins(Exception):
    pass


class _Lookahead(Calls):
    """Stops where a call begins, with all that was read still held."""

    def begin(self, name: str) -> None:
        self.check_name(name)
        raise _Begins


type Syntax = Callable[[Calls], Reading[None]]


def new_openai_id() -> str:
    return f"chatcmpl-tool-{secrets.token_hex(8)}"


@dataclass(frozen=True)
class CallFormat:
    syntax: Syntax
    openers: tuple[str, ...] = ()
    closers: tuple[str, ...] = ()  # may be left out
    inner_markers: tuple[str, ...] = ()
    unmarked_starts: tuple[str, ...] = ()  # how calls begin that have no opener
    has_bare_names: bool = False  # a name may stand outside JSON
    before_name: str = ""  # what always stands between an opener and the name, if anything does
    name_leads: tuple[str, ...] = ()  # stand for the openers there, if one opens several calls
    new_id: Callable[[], str] = new_openai_id
    shapes: tuple[CallShape, ...] = ()  # from which the grammar for strict tools is made

    @property
    def markers(self) -> tuple[str, ...]:
        return self.openers + self.closers + self.inner_markers

    @property
    def starts(self) -> tuple[str, ...]:
        return self.openers + self.unmarked_starts

    def leads_to_call(
        self,
        reader: Reader,
        writer: Writer,
        names: Mapping[str, Tool],
        allowed: Container[str] | None,
    ) -> Reading[bool]:
        """Look ahead from one of the `starts` for whether a call begins. Nothing is written."""
        marked = yield from reader.take(*self.openers)
        only_names = None if marked else names
        try:
            with suppress(Malformed):
                yield from self.syntax(
                    _Lookahead(reader, writer, self.markers, names, only_names, allowed)
                )
        except _Begins:
            return True
        return False

    def read(
        self,
        reader: Reader,
        writer: Writer,
        names: Mapping[str, Tool],
        allowed: Container[str] | None = None,
    ) -> Reading[None]:
        """Parse content and calls to the end of the text. A call not `allowed` is content."""
        owed: tuple[str, ...] = ()  # the closers, after a call that went wrong before its own
        while marker := (yield from reader.until(self.starts + owed, writer.content)):
            if marker in owed:
                yield from reader.take(marker)
                reader.release()
                owed = ()
                continue
            marked = yield from reader.take(*self.openers)
            calls = Calls(reader, writer, self.markers, names, None if marked else names, allowed)
            calls_before, closed = writer.num_calls, ""
            with suppress(Malformed):
                yield from self.syntax(calls)
                closed = yield from reader.take_after_space(*self.closers)
                if not closed and writer.num_calls > calls_before:
                    closed = reader.take_cut_off(self.closers)
            unused = reader.release()
            if calls.in_call and not (yield from reader.peek()):
                reader.ended_in_arguments = calls.in_arguments
            elif not closed:
                writer.content(unused)
            if writer.num_calls > calls_before:
                owed = () if closed else self.closers
