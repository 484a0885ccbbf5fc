"""Runs prompts through the engine's own loop, and records what the deployment made of them."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import Any, cast

import numpy as np
from msgspec.structs import replace

from jaxllm.config.engine import EngineConfig
from jaxllm.engine.messages import Died, Event, Outputs, Submit
from jaxllm.engine.scheduler import NON_FINITE_MESSAGE
from jaxllm.interrupts import take
from jaxllm.launch.labels import label_of
from jaxllm.launch.thread import EngineThread
from jaxllm.types.errors import ConfigError, EngineError
from jaxllm.types.requests import EngineRequest, SamplerSettings, TokenLogprobs
from jaxllm.types.sampling import MAX_LOGPROBS
from jaxllm.types.step import Chunk, Executor, StepPlan, StepResult
from jaxllm.types.token_ids import TokenIds
from jaxllm.verify.probes import Probe


@dataclass
class Answer:
    token_ids: list[int] = field(default_factory=list)
    # By position: of the token that follows it. A request that met a NaN lacks the rest.
    logprobs: list[TokenLogprobs] = field(default_factory=list)
    pooled: bytes | None = None  # in the place of both, from a pooler


@dataclass
class Trace:
    """The results of a prompt's three runs. The last is made to take the tokens of the first."""

    probe: Probe
    served: Answer  # with logprobs
    plain: Answer  # without, which takes another sampler, and from the prefix cache if that is on
    observed: Answer = field(default_factory=Answer)
    # By position: the kind of its step, and what each layer was given, [layers + 1, hidden].
    kinds: dict[int, str] = field(default_factory=dict)
    residuals: dict[int, np.ndarray] = field(default_factory=dict)

    @property
    def token_ids(self) -> list[int]:
        return self.probe.token_ids + self.served.token_ids


class _Observer:
    """An executor with smaller steps, which also records those of the requests in `traces`."""

    def __init__(self, executor: Executor, step_tokens: int) -> None:
        self._executor = executor
        # With draft tokens, no step would be of one token.
        ranks = executor.capacity.ranks
        tokens = min(step_tokens * ranks, executor.capacity.max_num_batched_tokens)
        changes = {"max_num_batched_tokens": tokens, "speculation": None}
        self.capacity = replace(executor.capacity, **changes)
        self.traces: dict[int, Trace] = {}  # by request
        self._requests: dict[int, int] = {}  # by slot

    def __getattr__(self, name: str) -> Any:
        return getattr(self._executor, name)

    def dispatch(self, plan: StepPlan) -> Callable[[], StepResult]:
        if not self.traces:
            return self._executor.dispatch(plan)
        self._requests |= {each.slot: each.request.id for each in plan.admissions}
        traces = [self.traces[self._requests[chunk.slot]] for chunk in plan.chunks]
        chunks = list(map(_as_served, plan.chunks, traces))
        result, residuals = self._executor.observe(replace(plan, chunks=chunks))
        for chunk, trace in zip(chunks, traces, strict=True):
            if chunk.start < len(trace.probe.token_ids):
                kind = "a later chunk" if chunk.start else "the first chunk"
            else:
                kind = "decoding in a batch" if len(chunks) > 1 else "decoding alone"
            layers = residuals[chunk.slot]
            stream = np.stack([layers[index] for index in range(len(layers))], axis=1)
            for position, rows in enumerate(stream, chunk.start):
                trace.kinds[position], trace.residuals[position] = kind, rows
        return lambda: result


def _as_served(chunk: Chunk, trace: Trace) -> Chunk:
    """Return the chunk with the tokens of the first run.

    Rounding may tip a choice between two tokens, and the runs would then be of two texts.
    """
    known = max(0, len(trace.probe.token_ids) - chunk.start)
    served = trace.token_ids[chunk.start + known : chunk.start + len(chunk.token_ids)]
    return replace(chunk, token_ids=chunk.token_ids[:known] + served)


class Deployment:
    """An engine that runs and records probes. It takes over an executor, and closes it."""

    def __init__(self, config: EngineConfig, executor: Executor, step_tokens: int) -> None:
        self._observer = _Observer(executor, step_tokens)
        top = min(MAX_LOGPROBS, config.model.vocab_size)
        self._scored = SamplerSettings(logprobs=top, prompt_logprobs=top)
        if config.pooling is not None:
            self._scored = SamplerSettings()
        self._events: SimpleQueue[Event] = SimpleQueue()
        self._ids = itertools.count()
        self._engine = EngineThread(
            cast(Executor, self._observer),
            self._events.put,
            prefix_caching=config.options.enable_prefix_caching,
            label=label_of(config.replica, config.options.data_parallel_size),
        )

    def close(self) -> None:
        self._engine.close()

    def trace(self, batch: list[Probe]) -> list[Trace]:
        self._observer.traces = {}
        served, plain = (
            self._answer([self._request(probe, sampler) for probe in batch])
            for sampler in (self._scored, SamplerSettings())
        )
        traces = list(map(Trace, batch, served, plain))
        # Where a NaN ended a request, the observed one goes as far as the step that met it.
        requests = [
            replace(request, max_tokens=min(request.max_tokens, len(answer.token_ids) + 1))
            for probe, answer in zip(batch, served, strict=True)
            for request in [self._request(probe, self._scored)]
        ]
        # Every token must be observed, so none may come from the prefix cache.
        requests = [replace(each, cache_scope=each.id.to_bytes(8)) for each in requests]
        self._observer.traces = {each.id: t for each, t in zip(requests, traces, strict=True)}
        for trace, answer in zip(traces, self._answer(requests), strict=True):
            trace.observed = answer
        return traces

    def _request(self, probe: Probe, sampler: SamplerSettings) -> EngineRequest:
        return EngineRequest(
            id=next(self._ids),
            prompt_token_ids=TokenIds.of(probe.token_ids),
            max_tokens=probe.new_tokens,
            sampler=sampler,
            adapter=probe.adapter,
            tiles=list(probe.tiles),
        )

    def _answer(self, requests: list[EngineRequest]) -> list[Answer]:
        self._engine.send(Submit(requests))
        answers, unfinished = {request.id: Answer() for request in requests}, len(requests)
        while unfinished:
            match take(self._events):
                case Died(message):
                    raise EngineError(message)
                case Outputs(outputs):
                    for output in outputs:
                        if output.error not in (None, NON_FINITE_MESSAGE):
                            raise ConfigError(output.error)
                        answer = answers[output.request_id]
                        answer.token_ids += output.token_ids
                        answer.pooled = output.pooled
                        for rows in (output.prompt_logprobs, output.logprobs):
                            answer.logprobs += map(TokenLogprobs.unpacked, rows or ())
                        unfinished -= output.finish_reason is not None
        return list(answers.values())
