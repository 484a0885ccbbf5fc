"""Starts requests to embed, classify and score, on any protocol."""

from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import msgspec

from jaxllm.config.pooling import PoolingTask
from jaxllm.frontend import Generation, Prompt
from jaxllm.frontend.pooling import Pooled, Scoring, Tokenization
from jaxllm.server.service import Service
from jaxllm.types.errors import RequestError
from jaxllm.types.outputs import Delta
from jaxllm.types.pooling import PoolingParams

MAX_INPUTS = 8192
MAX_REPEATED_CHARACTERS = 2**25  # of a query and its instruction, in all pairs together


class Routing(Protocol):
    """The fields of a request that say which weights serve it, and how soon."""

    model: str
    priority: int


def check_count(name: str, count: int) -> None:
    if not 1 <= count <= MAX_INPUTS:
        raise RequestError(f"{name} must have from 1 to {MAX_INPUTS} entries; got {count}.")


def start(
    service: Service,
    routing: Routing,
    task: PoolingTask,
    inputs: Sequence[str | Prompt],
    params: PoolingParams,
    settings: Tokenization,
) -> list[Pooled]:
    frontend = service.frontend.pooling(task)
    service.adapter_for(routing.model)  # to refuse before the texts are tokenized
    started = frontend.start(inputs, [params] * len(inputs), settings)
    _route(service, routing, started)
    return started


def start_scoring(
    service: Service,
    routing: Routing,
    queries: Sequence[str],
    documents: Sequence[str],
    params: PoolingParams,
    settings: Tokenization,
) -> Scoring:
    frontend = service.frontend.pooling("score")
    service.adapter_for(routing.model)
    repeated = len(msgspec.json.encode(settings.chat_template_kwargs, enc_hook=str))
    repeated += len(queries[0]) if len(queries) == 1 else 0
    if repeated * len(documents) > MAX_REPEATED_CHARACTERS:
        raise RequestError(
            f"The query and its instruction, once for each document, may have at most "
            f"{MAX_REPEATED_CHARACTERS} characters. Send fewer documents at a time."
        )
    scoring = frontend.start_scoring(queries, documents, params, settings)
    _route(service, routing, scoring.generations)
    return scoring


def template_variables(instruction: str | None, given: dict[str, Any] | None) -> dict[str, Any]:
    return ({} if instruction is None else {"instruction": instruction}) | (given or {})


def _route(service: Service, routing: Routing, started: list[Pooled]) -> None:
    service.frontend.prioritize(started, routing.priority)
    if adapter := service.adapter_for(routing.model):
        for each in started:
            each.use_adapter(adapter)


class PooledReply:
    """The `Reply` of prompts that are never streamed. `pieces` is read once they have finished."""

    streamed = False

    def __init__(self, generations: Sequence[Pooled], pieces: Iterator[bytes]) -> None:
        self.generations: list[Generation] = list(generations)
        self._pieces = pieces

    def response(self) -> Iterator[bytes]:
        return self._pieces

    def stream(self, prompt_index: int, delta: Delta) -> Iterator[bytes]:
        raise NotImplementedError

    def end_stream(self) -> bytes:
        raise NotImplementedError


def count_tokens(generations: Sequence[Pooled]) -> tuple[int, int]:
    """Return the prompts' tokens, and how many of those came from the prefix cache."""
    total = sum(len(each.prompt.token_ids) for each in generations)
    return total, sum(each.num_cached_tokens for each in generations)
