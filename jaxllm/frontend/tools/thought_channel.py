"""Gemma 4's reasoning, which the model may leave out even when it is asked to think."""

from dataclasses import dataclass

from jaxllm.frontend.tools.reader import Reader, Reading
from jaxllm.frontend.tools.reasoning import ReasoningFormat
from jaxllm.types.structured import FramedParams, StructuredOutputsParams

_NAME = "thought"  # of the channel, after its opener
_THINKING_IS_ON = "<|think|>"  # in the system turn


@dataclass(frozen=True)
class ThoughtChannel(ReasoningFormat):
    opener: str = "<|channel>"
    closer: str = "<channel|>"

    def is_opened_by(self, prompt: str) -> bool:
        return super().is_opened_by(prompt.rstrip().removesuffix(_NAME))

    def left_open(self, prompt: str, *, continued: str | None) -> bool | None:
        """Never return False: the model may open a channel after one that the prompt closed."""
        return super().left_open(prompt, continued=continued) or None

    def constrained(
        self, constraint: StructuredOutputsParams, prompt: str, *, is_open: bool
    ) -> tuple[StructuredOutputsParams, bool]:
        """Let the model choose between reasoning and answering at once, if it may think."""
        if is_open:
            return super().constrained(constraint, prompt, is_open=True)
        if _THINKING_IS_ON not in prompt:
            return constraint, False
        frame = f"start: ({self.opener} TEXT? {self.closer})? answer\nTEXT: /(?s).+/"
        return FramedParams(frame=frame, parts={"answer": constraint}), False

    def take_opener(self, reader: Reader) -> Reading[bool]:
        if not (yield from super().take_opener(reader)):
            return bool((yield from reader.sees([self.closer])))  # alone, it is an empty thought
        if (yield from reader.sees([f"{_NAME}\n", _NAME + self.closer])):
            yield from reader.take(_NAME)
        else:
            reader.take_cut_off([f"{_NAME}\n"])
        return True
