"""Keeps a request's stop strings away from the reasoning, which they would leave unanswered."""

from collections.abc import Iterable

from jaxllm.frontend.stop_strings import StopStrings
from jaxllm.frontend.tools.reasoning import ReasoningFormat


class StopStringsAfterReasoning(StopStrings):
    """Matches stop strings only after the reasoning, unless one holds its closing marker."""

    def __init__(
        self,
        stops: Iterable[str],
        *,
        include_in_output: bool,
        reasoning: ReasoningFormat,
        is_open: bool,
    ) -> None:
        stops = list(stops)
        super().__init__(stops, include_in_output=include_in_output)
        self._reasoning = reasoning
        self._start = ""  # held while it may still become the opening marker
        self._recent = ""  # enough of the reasoning to find a closing marker that comes in pieces
        self._pass = self._in_reasoning if is_open else self._at_start
        self._in_answer = any(reasoning.closer in stop for stop in stops)

    def add(self, piece: str, *, may_stop: bool) -> str:
        passed, answer = ("", piece) if self._in_answer else self._pass(piece)
        return passed + super().add(answer, may_stop=may_stop)

    def finish(self) -> str:
        return super().add(self._start, may_stop=True) + super().finish()

    # Each of these splits a piece into the text before the answer, and the answer's own.

    def _at_start(self, piece: str) -> tuple[str, str]:
        text, self._start = self._start + piece, ""
        if text.lstrip().startswith(self._reasoning.opener):
            self._pass = self._in_reasoning
            return self._pass(text)
        if self._reasoning.opener.startswith(text.lstrip()):
            self._start = text
            return "", ""
        self._in_answer = True
        return "", text

    def _in_reasoning(self, piece: str) -> tuple[str, str]:
        closer, text = self._reasoning.closer, self._recent + piece
        self._recent = text[-len(closer) :]
        if closer not in text:
            return piece, ""
        after = text.partition(closer)[2]
        self._pass = self._after_closer
        newlines, answer = self._pass(after)
        return piece.removesuffix(after) + newlines, answer

    def _after_closer(self, piece: str) -> tuple[str, str]:
        answer = piece.lstrip("\n")
        self._in_answer = bool(answer)
        return piece.removesuffix(answer), answer
