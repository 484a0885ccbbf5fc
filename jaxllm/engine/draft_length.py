"""Chooses how many draft tokens each sequence gets in a step, down to none."""

from jaxllm.engine.padding import step_time
from jaxllm.types.step import DraftCosts, StepCosts

# What is measured fades with each step, towards this hope. So a head that has stopped drafting is
# tried again, and the more rarely the more that costs.
HOPED_ACCEPTANCE, FADING = 0.8, 0.995
LEAST_GAIN = 1.02  # of one more draft token, as the times are only estimates


class DraftLength:
    """Maximizes the tokens that a step of decodes yields in its time, by measured acceptance."""

    def __init__(self, steps: StepCosts, costs: DraftCosts, most: int) -> None:
        self._steps, self._costs = steps, costs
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
        plain = (without := self._time(decodes)) + costs.per_context_token * context
        best, best_rate, tokens, chance = 0, decodes / plain, float(decodes), 1.0
        acceptance = HOPED_ACCEPTANCE
        for length, (reached, accepted) in enumerate(
            zip(self._reached, self._accepted, strict=True), 1
        ):
            if (size := decodes + length * drafting) > self._steps.buckets[-1]:
                break
            # A place that is rarely reached is hoped to do no better than the one before.
            acceptance = (accepted + min(acceptance, HOPED_ACCEPTANCE)) / (reached + 1)
            chance *= acceptance
            tokens += drafting * chance
            added = self._time(size) - without + costs.per_token * (size - decodes)
            added += length * costs.one_pass * plain
            if (rate := tokens / (plain + added)) > LEAST_GAIN * best_rate:
                best, best_rate = length, rate
        return best

    def _time(self, size: int) -> float:
        unread = self._costs.expert_share * (1 - self._costs.expert_chance) ** size
        least = round(self._steps.least_tokens * (1 - unread))
        time = step_time(StepCosts(self._steps.buckets, least), size)
        return time * self._costs.lone_token if size == 1 else time
