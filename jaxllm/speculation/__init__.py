"""Speculative decoding: the proposers of draft tokens, one to a file. No JAX."""

from jaxllm.speculation.draft_head import DraftHeadProposer
from jaxllm.speculation.draft_model import DraftModel, DraftModelProposer
from jaxllm.speculation.ngram import NgramProposer
from jaxllm.speculation.proposer import Proposer
from jaxllm.types.step import Capacity

__all__ = ["DraftModel", "Proposer", "create_proposer"]


def create_proposer(capacity: Capacity, draft: DraftModel | None = None) -> Proposer | None:
    """Return the configured proposer, if any. Only an executor has a `draft` to pass."""
    if capacity.speculation is None:
        return None
    if lookup := capacity.speculation.lookup:
        return NgramProposer(*lookup)
    if capacity.drafts_on_devices:
        return DraftHeadProposer(capacity)
    return DraftModelProposer(capacity, draft)
