"""Parses one answer as its text arrives."""

from collections.abc import Callable, Sequence

from jaxllm.frontend.tools.answer import Answer
from jaxllm.frontend.tools.reader import Reader, Reading
from jaxllm.frontend.tools.writer import Writer

type Stage = Callable[[Reader, Writer], Reading[None]]


class AnswerParser:
    """Runs the stages over one answer's text in turn. What they leave is content."""

    def __init__(self, stages: Sequence[Stage], writer: Writer, reason_after_calls: str) -> None:
        self._reader = Reader()
        self._writer = writer
        self._reason_after_calls = reason_after_calls
        self._reading = _read(stages, self._reader, writer) if stages else None

    @property
    def ended_in_arguments(self) -> bool:
        """Whether the answer has stopped before its last call was whole."""
        return self._reader.ended_in_arguments

    def feed(self, text: str, finish_reason: str | None = None) -> Answer:
        """Parse more text, and return what it adds, if anything. The last has a `finish_reason`."""
        if self._reading is None:
            return Answer(content=text, finish_reason=finish_reason)
        self._reader.add(text, finish_reason)
        next(self._reading, None)
        piece = self._writer.take()
        called = finish_reason == "stop" and self._writer.num_calls
        is_whole = called and not self._reader.ended_in_arguments
        piece.finish_reason = self._reason_after_calls if is_whole else finish_reason
        return piece


def _read(stages: Sequence[Stage], reader: Reader, writer: Writer) -> Reading[None]:
    for stage in stages:
        yield from stage(reader, writer)
    yield from reader.until((), writer.content)
    writer.end()
