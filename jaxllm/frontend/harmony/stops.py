"""Keeps a request's stop strings away from Harmony's headers and reasoning."""

from collections.abc import Callable, Iterable

from jaxllm.frontend.harmony.reader import Header, read_messages
from jaxllm.frontend.harmony.tokens import CHANNEL, CLOSERS, END, MESSAGE, START
from jaxllm.frontend.stop_strings import StopStrings
from jaxllm.frontend.tools.reader import Reader, Sink


class StopStringsInAnswers(StopStrings):
    """Matches stop strings within each message that is no reasoning.

    It reads the messages to tell which those are, and writes each again with a regular header.
    """

    def __init__(
        self,
        stops: Iterable[str],
        *,
        include_in_output: bool,
        opening: str,
        is_reasoning: Callable[[Header], bool],
    ) -> None:
        super().__init__(stops, include_in_output=include_in_output)
        self._is_reasoning = is_reasoning
        self._passed: list[str] = []
        self._may_stop = False
        self._reader = Reader()
        self._reader.add(opening, None)
        self._reading = read_messages(self._reader, self)

    def add(self, piece: str, *, may_stop: bool) -> str:
        self._may_stop = may_stop
        return self._read(piece, None)

    def finish(self) -> str:
        return self._read("", "length")

    def begin(self, header: Header) -> Sink:
        recipient = f" to={header.recipient or 'all'}"
        channel = "" if header.channel is None else CHANNEL + header.channel
        self._passed.append(f"{START}{header.author}{recipient}{channel}{MESSAGE}")
        return self._passed.append if self._is_reasoning(header) else self._match

    def end(self, marker: str) -> None:
        if self.found is None:
            self._passed.append(super().finish())
            self._tail = ""
            if marker:
                self._passed.append(marker if marker in CLOSERS else END)

    def _match(self, text: str) -> None:
        if self.found is None:
            self._passed.append(super().add(text, may_stop=self._may_stop))

    def _read(self, piece: str, finish_reason: str | None) -> str:
        self._reader.add(piece, finish_reason)
        next(self._reading, None)
        passed = "".join(self._passed)
        self._passed.clear()
        return passed
