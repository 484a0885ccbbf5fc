"""How many recurrent states a deployment keeps, and so how many sequences run by default."""

from msgspec import structs

from jaxllm.config.engine import EngineConfig
from jaxllm.types.step import Capacity

# With the prefix cache, a sequence holds its own state, and leaves snapshots at the end of its
# prompt and of its answer. As with pages, running sequences come before what is only cached.
MOST_ROWS_PER_SEQUENCE = 8
TYPICAL_TOKENS = 2048  # in a sequence


def state_fraction(state_bytes: int, token_bytes: float) -> float:
    """Return recurrent state's part of what it shares with the KV cache: at least half.

    Beyond that it is its part of a typical sequence, so that both fill at about the same load.
    """
    return max(0.5, state_bytes / (state_bytes + TYPICAL_TOKENS * token_bytes))


def with_state_rows(config: EngineConfig, capacity: Capacity, affordable: int) -> Capacity:
    """Return the capacity with up to `affordable` rows, or as many as --max-num-seqs needs."""
    caching = config.options.enable_prefix_caching or config.options.kv_transfer
    sequences = capacity.of_one_rank.max_num_seqs
    if config.options.max_num_seqs is None:
        sequences = max(1, min(sequences, affordable - 1 if caching else affordable))
    rows = sequences
    if caching:  # the last sequence to start may still read a snapshot
        rows = max(sequences + 1, min(affordable, MOST_ROWS_PER_SEQUENCE * sequences))
    if capacity.speculation:  # a row for each token of a chunk, in two steps, as far as they fit
        drafting = 2 * (1 + capacity.speculation.max_draft_tokens) * sequences
        rows = max(rows, min(affordable, rows + drafting))
    return structs.replace(capacity, max_num_seqs=capacity.ranks * sequences, state_rows=rows)
