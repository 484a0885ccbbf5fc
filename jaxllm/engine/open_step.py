"""A step while the scheduler fills it: what it holds so far, and how much more it takes."""

from jaxllm.engine.sequence import Run
from jaxllm.engine.tiles import StepTiles
from jaxllm.types.step import Chunk, StepPlan

# By about this position, attention makes a chunk cost twice what a prompt's first does. So beside
# other sequences a step is halved here, and again each time that the position doubles.
LONG_CONTEXT = 32768
LEAST_SHRUNK_STEP = 512


class OpenStep:
    """A step's plan so far, with its remaining token budget."""

    def __init__(self, max_tokens: int, decodes: int) -> None:
        self._max_tokens = self.budget = max_tokens
        self.decodes = decodes  # how many more sequences may feed back a token that the host holds
        self.tiles = StepTiles()
        self.plan = StepPlan([], [], self.tiles.to_encode)
        self.runs: list[Run] = []  # one for each chunk
        self.to_cache: list[Run] = []  # those that complete a page of known tokens, to be cached
        self.filled_keys: set[bytes] = set()
        self.to_slide: list[Run] = []  # those whose windows may have left a page
        self.short_of_pages = False

    @property
    def spent(self) -> int:
        return self._max_tokens - self.budget

    def chunk_limit(self, start: int) -> int:
        """Return the longest chunk from `start` that the step's other sequences should wait for."""
        if not self.runs or start < LONG_CONTEXT:
            return self.budget
        size = max(LEAST_SHRUNK_STEP, self._max_tokens >> (start // LONG_CONTEXT).bit_length())
        return max(size - self.spent, size // 2)  # however many others there are

    def include(self, run: Run, chunk: Chunk) -> None:
        """Add a run's chunk to the step, and charge it to the budget."""
        count = len(chunk.token_ids)
        run.num_scheduled += count
        run.steps_in_flight += 1
        run.num_samples += chunk.samples
        self.budget -= count
        self.runs.append(run)
        self.plan.chunks.append(chunk)
