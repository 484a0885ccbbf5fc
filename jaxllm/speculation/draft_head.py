"""Proposes the tokens of an EAGLE-3 head or an MTP layer. They never leave the devices."""

from msgspec.structs import replace

from jaxllm.speculation.proposer import TokenHistory
from jaxllm.types.step import Capacity, Chunk, StepPlan


class DraftHeadProposer:
    """Gives placeholders, which `runtime/drafting/` replaces in the batch metadata."""

    def __init__(self, capacity: Capacity) -> None:
        self._groups = len(capacity.windows)

    def propose(self, sequence: TokenHistory, limit: int) -> list[int]:
        return [0] * limit

    def fill(self, plan: StepPlan) -> list[Chunk]:
        """Return the chunks as if they had no slack, in which case a decode names one row."""
        return [
            replace(chunk, pages=chunk.pages[: self._groups])
            if chunk.slack and not chunk.num_draft_tokens
            else chunk
            for chunk in plan.chunks
        ]
