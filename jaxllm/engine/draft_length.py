"""Chooses how many draft tokens each sequence gets in a step, down to none."""

from jaxllm.engine.padding import CONTEXT_LIKE_WEIGHTS, step_time
from jaxllm.types.step import StepCosts

# What is measured fades with each step, towards this hope. So a head that has stopped drafting is
# tried again, and the more rarely the more that costs.
HOPED_ACCEPTANCE, FADING = 0.8, 0.995
LEAST_GAIN = 1.02  # of one more draft token, as the times are only estimates
SAMPLING = 0.1  # what the output head and the sampler add to a token's time


class DraftLength:
    """Maximizes the tokens that a step of decodes yields in its time, by the measured acceptance.

    `pass_cost` is the time of one pass of the head, as a fraction of the model's.
    """

    def __init__(self, costs: StepCosts, most: int, pass_cost: float) -> None:
        self._costs, self._pass_cost = costs, pass_cost
        # For each place in a draft: how often all before it were accepted, and how often it was.
        self._reached, self._accepted = [0.0] * most, [0.0] * most

    def observe(self, proposed: int, accepted: int) -> None:
        for place in range(min(proposed, accepted + 1)):
            self._reached[place] += 1
            self._accepted[place] += place < accepted

    def choose(self, decodes: int, drafting: int, context: int) -> int:
        """Return the length for a step of `decodes`, of which `drafting` can take draft tokens.

        `context` is all their tokens. Call it once for each step.
        """
        self._reached = [FADING * count for count in self._reached]
        self._accepted = [FADING * count for count in self._accepted]
        costs = self._costs
        plain = step_time(costs, decodes) + costs.least_tokens * context / CONTEXT_LIKE_WEIGHTS
        best, best_rate, tokens, chance = 0, decodes / plain, float(decodes), 1.0
        for length, (reached, accepted) in enumerate(
            zip(self._reached, self._accepted, strict=True), 1
        ):
            if (size := decodes + length * drafting) > costs.buckets[-1]:
                break
            chance *= (accepted + HOPED_ACCEPTANCE) / (reached + 1)
            tokens += drafting * chance
            verifying = step_time(costs, size) - step_time(costs, decodes)
            added = verifying + SAMPLING * (size - decodes) + length * self._pass_cost * plain
            if (rate := tokens / (plain + added)) > LEAST_GAIN * best_rate:
                best, best_rate = length, rate
        return best
