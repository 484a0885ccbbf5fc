"""Decides whether a step just above a bucket's size should leave its last tokens to the next step.

Times are in tokens: the time that one more token adds to a large step.
"""

from bisect import bisect_left, bisect_right

from jaxllm.types.step import StepCosts

# The KV cache of about so many tokens takes as long to read as the weights do.
CONTEXT_LIKE_WEIGHTS = 65536


def edge_below(costs: StepCosts, size: int) -> int:
    """Return the largest bucket of at most `size` tokens."""
    return costs.buckets[bisect_right(costs.buckets, size) - 1]


def is_worth_cutting(costs: StepCosts, size: int, rest: int, context: int, decodes: int) -> bool:
    """Return whether it is faster to move the last `rest` tokens of a step to the next step.

    They follow `context` tokens of their sequence. The next step has `decodes` tokens of other
    sequences in any case.
    """
    if decodes + rest > costs.buckets[-1]:
        return False
    saved = step_time(costs, size) - step_time(costs, size - rest)
    # The sequence runs for one more step, so it also bears its part of what that costs anyway.
    added = step_time(costs, decodes + rest) - step_time(costs, decodes) * decodes / (decodes + 1)
    return saved > added + costs.least_tokens * context / CONTEXT_LIKE_WEIGHTS


def step_time(costs: StepCosts, size: int) -> float:
    """Estimate a step's time. Reading the weights and computing overlap only in part."""
    padded = costs.buckets[bisect_left(costs.buckets, size)]
    return max(costs.least_tokens, padded + costs.least_tokens / 2)
