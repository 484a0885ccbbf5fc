"""Reasoning that a model writes between two markers, before its answer."""

import re
from collections.abc import Container, Mapping
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import Any

from jaxllm.frontend.tools.calls import CallFormat
from jaxllm.frontend.tools.definitions import Tool
from jaxllm.frontend.tools.reader import SPACE, Reader, Reading
from jaxllm.frontend.tools.writer import Writer
from jaxllm.types.structured import StructuredOutputsParams

_NEWLINES = re.compile(r"\n*")


@dataclass(frozen=True)
class ReasoningFormat:
    opener: str
    closer: str
    opener_is_implied: bool = False

    def is_opened_by(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(self.opener)

    def left_open(self, prompt: str, *, continued: str | None) -> bool | None:
        """Return whether the prompt opens the reasoning or closes it, or None if it does neither.

        Only its end counts, since earlier turns and the user's own text can hold markers too.
        `continued` is the text of a final message that the answer goes on from.
        """
        end = prompt.rstrip()
        if text := (continued or "").strip():
            opened = text.startswith(self.opener)
            opened |= self.is_opened_by(end.removesuffix(text))
            return opened and self.closer not in text
        if end.endswith(self.closer):
            return False
        return True if self.opener_is_implied or self.is_opened_by(end) else None

    def constrained(
        self, constraint: StructuredOutputsParams, prompt: str, *, is_open: bool
    ) -> tuple[StructuredOutputsParams, bool]:
        """Return a constraint that leaves the reasoning free, and whether answers begin in that.

        Here they do, as text that the constraint has not seen must not pass for content.
        """
        return replace(constraint, start_after=self.closer), True

    def take_opener(self, reader: Reader) -> Reading[bool]:
        return bool((yield from reader.take_after_space(self.opener)))

    def read(
        self,
        reader: Reader,
        writer: Writer,
        *,
        is_open: bool,
        call_format: CallFormat | None = None,
        names: Mapping[str, Tool] = MappingProxyType({}),
        allowed: Container[str] | None = None,
    ) -> Reading[None]:
        """Parse the reasoning. Newlines beside its markers are dropped, as templates add them.

        Reasoning that no answer follows ends at its first call in `call_format`, and the rest is
        read as calls. With an answer, that call was only a thought. Until then, the text waits.
        """
        if (yield from self.take_opener(reader)):
            reader.release()
            yield from reader.stream(_NEWLINES)
            reader.release()
        elif is_open:
            writer.reasoning(reader.release())
        else:
            writer.content(reader.release())
            return
        starts = call_format.starts if call_format else ()
        while (yield from reader.until((self.closer, "\n", *starts), writer.reasoning)):
            yield from reader.stream(_NEWLINES)
            if (yield from reader.take(self.closer)):
                yield from reader.stream(_NEWLINES)
                reader.release()
                return
            if call_format and (yield from reader.sees(starts)):
                start = reader.mark()
                is_call = yield from call_format.leads_to_call(reader, writer, names, allowed)
                read = reader.since(start)
                if is_call or self.closer in read:
                    reader.rewind(start)
                    if (yield from self._has_no_answer(reader)):
                        reader.release()
                        yield from call_format.read(reader, writer, names, allowed)
                        return
                    starts = ()
                else:
                    reader.rewind(start, keep=len(read.rstrip("\n")))
            writer.reasoning(reader.release())

    def _has_no_answer(self, reader: Reader) -> Reading[bool]:
        """Whether the model ends with nothing after its reasoning. Only a last closer is taken."""
        start = reader.mark()
        yield from reader.until((self.closer,), None)
        rest = reader.since(start)
        yield from reader.take(self.closer)
        yield from reader.stream(SPACE)
        if (yield from reader.peek()) or reader.hit_limit:
            reader.rewind(start)
            return False
        reader.add(rest, "stop")
        return True


class ReasoningOnRequest(ReasoningFormat):
    """The reasoning of a model that answers at once unless the prompt opens a thought."""

    def constrained(
        self, constraint: StructuredOutputsParams, prompt: str, *, is_open: bool
    ) -> tuple[StructuredOutputsParams, bool]:
        if is_open:
            return super().constrained(constraint, prompt, is_open=True)
        return constraint, False


class ReasoningInContent(ReasoningFormat):
    """Reasoning that stays in the content with both markers, so that any client sends it back."""

    def read(self, reader: Reader, writer: Writer, *, is_open: bool, **_: Any) -> Reading[None]:
        if not (yield from self.take_opener(reader)):
            writer.content(self.opener)
        writer.content(reader.release())
        yield from reader.until((self.closer,), writer.content)
        yield from reader.take(self.closer)
        writer.content(reader.release())
