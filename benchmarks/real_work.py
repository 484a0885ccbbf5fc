"""The cases that run with default flags: long contexts, agents, rollouts, scoring and JSON."""

import math
import statistics
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from benchmarks.engines import Batch, Engine, Tokens
from benchmarks.workloads import shrunk

LONG_MODEL_LEN = 65_536

Figures = Iterator[tuple[str, float]]  # one by one, so that a failure loses only those after it

_PERSON = {"name": {"type": "string"}, "age": {"type": "integer"}, "kind": {"enum": ["a", "b"]}}
SCHEMA = {
    "type": "array",
    "minItems": 40,
    "items": {
        "type": "object",
        "properties": _PERSON,
        "required": list(_PERSON),
        "additionalProperties": False,
    },
}


class Client:
    """Sends one case's requests. It divides every length that it is given by `shrink`."""

    def __init__(self, engine: Engine, case: str, vocab_size: int, shrink: int) -> None:
        self.engine, self._shrink = engine, shrink
        self._rng = np.random.default_rng(zlib.crc32(case.encode()))  # cases share no prefix
        self._ids = (100, min(49_000, vocab_size))  # ordinary tokens in any real vocabulary

    def length(self, tokens: int) -> int:
        return shrunk(tokens, self._shrink)

    def prompt(self, tokens: int) -> Tokens:
        return self._rng.integers(*self._ids, self.length(tokens)).tolist()

    def prompts(self, count: int, tokens: int) -> list[Tokens]:
        return [self.prompt(tokens) for _ in range(count)]

    def generate(self, prompts: list[Tokens], tokens: int, **sampling: Any) -> Batch:
        return self.engine.generate(prompts, [self.length(tokens)] * len(prompts), **sampling)

    def first_token_ms(self, new_tokens: int, context: Tokens | None = None) -> float:
        """Returns the median time of three prompts, each with other tokens after the context."""
        prompts = [(context or []) + self.prompt(new_tokens) for _ in range(3)]
        return 1e3 * statistics.median(self.generate([each], 1).seconds for each in prompts)

    def step_ms(self, prompts: list[Tokens], steps: int = 64) -> float:
        """Returns the time of a decode step, once the prompts are in the prefix cache."""

        def seconds(tokens: int) -> float:
            return self.engine.generate(prompts, [tokens] * len(prompts)).seconds

        steps = self.length(steps)
        seconds(8)
        short, full = (min(seconds(tokens), seconds(tokens)) for tokens in (8, 8 + steps))
        return 1e3 * (full - short) / steps


def prefills(client: Client) -> Figures:
    client.generate([client.prompt(8192)], 1)
    for tokens in (1030, 2060, 4100):
        yield f"of_{tokens}_ms", client.first_token_ms(tokens)


def batches(client: Client) -> Figures:
    for count in (48, 96, 160):
        yield f"of_{count}_ms", client.step_ms(client.prompts(count, 1024))


def long(client: Client) -> Figures:
    context = client.prompt(64_000)
    yield "prefill_ms", 1e3 * client.generate([context], 1).seconds
    for tokens in (64, 256, 1024):
        yield f"turn_of_{tokens}_ms", client.first_token_ms(tokens, context)
    yield "alone_ms", client.step_ms([context])
    yield "beside_31_ms", client.step_ms([context, *client.prompts(31, 1000)])


def agents(client: Client) -> Figures:
    system = client.prompt(8000)
    seconds = client.generate([system], 1).seconds
    histories = [system + task for task in client.prompts(32, 50)]
    for _ in range(4):
        prompts = [history + client.prompt(500) for history in histories]
        turn = client.generate(prompts, 96)
        histories = [asked + answer for asked, answer in zip(prompts, turn.answers, strict=True)]
        seconds += turn.seconds
    yield "seconds", seconds


def rollouts(client: Client) -> Figures:
    def sample(tokens: int) -> Batch:
        return client.generate(client.prompts(32, 1000), tokens, n=8, temperature=1.0, logprobs=0)

    sample(4)
    yield "output_tokens_per_s", _rate(sample(256))


def scoring(client: Client) -> Figures:
    def score(count: int) -> float:
        return client.generate(client.prompts(count, 1000), 1, prompt_logprobs=1).seconds

    score(2)
    yield "seconds", score(32)


def json(client: Client) -> Figures:
    def answer(count: int, tokens: int) -> Batch:
        text = {"temperature": 1.0, "ignore_eos": False, "detokenize": True}
        return client.generate(client.prompts(count, 128), tokens, schema=SCHEMA, **text)

    for count in (1, 64):
        answer(count, 8)
        yield f"of_{count}_tokens_per_s", _rate(answer(count, 256))


def capacity(client: Client) -> Figures:
    """Overfills the cache with running requests, and then counts what it kept, newest first: a miss
    evicts the rest."""
    yield "stated_tokens", (stated := client.engine.stated_cache_tokens())
    count = math.ceil(1.02 * stated / client.length(8192))
    # The last token of a prompt is always computed. One more makes all the whole pages count.
    prompts = [prompt + client.prompt(1) for prompt in client.prompts(count, 8192)]
    client.generate(prompts, count + 8)  # a prompt takes a step, so the first outlasts them all
    held = 0
    for prompt in reversed(prompts):
        [found] = client.generate([prompt], 1).cached
        held += found
        if not found:
            break
    yield "held_tokens", held
    yield "ms_per_token", client.step_ms([client.prompt(128)], 128)
    client.generate(
        [client.prompt(128)], 768
    )  # with those above, enough for a packed copy to return
    yield "later_ms_per_token", client.step_ms([client.prompt(128)], 128)


def _rate(batch: Batch) -> float:
    return sum(map(len, batch.answers)) / batch.seconds


# In the order of a run. `capacity` is last, since a full cache may change how an engine works.
REAL_WORK: dict[str, Callable[[Client], Figures]] = {
    case.__name__: case
    for case in (prefills, batches, long, agents, rollouts, scoring, json, capacity)
}
