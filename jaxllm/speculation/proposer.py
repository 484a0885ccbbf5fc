"""The interface of a method of speculative decoding."""

from typing import Protocol

from jaxllm.types.step import Chunk, StepPlan


class TokenHistory(Protocol):
    """A sequence's prompt and the output tokens that the host has read."""

    length: int

    def tokens(self, start: int, end: int) -> list[int]: ...

    def token_bytes(self) -> bytearray:
        """Return all the tokens as int32 bytes, which the caller must not change."""


class Proposer(Protocol):
    """Supplies draft tokens. Verifying them and rolling back are the same for every proposer.

    The scheduler calls `propose` and the executor calls `fill`. They may be on different hosts,
    so each has an instance of its own, and only the step's plan passes between the two.
    """

    def propose(self, sequence: TokenHistory, limit: int) -> list[int]:
        """Return up to `limit` draft tokens, with placeholders for those that `fill` computes."""

    def fill(self, plan: StepPlan) -> list[Chunk]:
        """Return the plan's chunks with every placeholder replaced, just before the step runs."""
