"""The Python interface for asyncio, and for trainers that keep requests in flight."""

import asyncio
import os
import reprlib
from collections.abc import AsyncGenerator, Iterable
from contextlib import closing, suppress
from copy import copy
from typing import Any, Self

from jaxllm.engine.arg_utils import EngineArgs
from jaxllm.frontend import Generation
from jaxllm.launch.exchange import Exchange, Mail
from jaxllm.launch.replicas import ReplicasDifferError
from jaxllm.launch.router import Mailbox
from jaxllm.llm import LLM
from jaxllm.types import checks
from jaxllm.types.arrays import NamedArrays
from jaxllm.types.errors import GenerationError, RequestError
from jaxllm.types.lora import LoRARequest
from jaxllm.types.outputs import CompletionOutput, Delta, RequestOutput
from jaxllm.types.prompts import PromptType
from jaxllm.types.sampling import RequestOutputKind, SamplingParams
from jaxllm.types.step import KV_CACHE, WEIGHTS

_PAUSE_MODES = ("abort", "wait", "keep")

type _Inbox = asyncio.Queue[Mail | None]  # None aborts the request


class _Answers:
    """Joins a request's deltas into outputs of the kind that it asked for."""

    def __init__(self, generation: Generation, params: SamplingParams) -> None:
        self._generation, self._kind = generation, vars(params)["output_kind"]
        scored = params.logprobs is not None
        self._answers = [
            CompletionOutput(index, "", [], 0.0 if scored else None, [] if scored else None)
            for index in range(params.n)
        ]
        self._changed: set[int] = set()
        self._prompt_token_ids = generation.prompt.token_ids[:]
        self._prompt_logprobs: list[Any] | None = None

    @property
    def finished(self) -> bool:
        return all(answer.finished() for answer in self._answers)

    def add(self, delta: Delta) -> None:
        answer = self._answers[delta.index]
        self._changed.add(delta.index)
        answer.text += delta.text
        answer.token_ids += delta.token_ids
        answer.finish_reason, answer.stop_reason = delta.finish_reason, delta.stop_reason
        answer.routed_experts = delta.routed_experts
        if answer.logprobs is not None and answer.cumulative_logprob is not None:
            for token_id, position in zip(delta.token_ids, delta.logprobs or (), strict=True):
                answer.logprobs.append(position)
                answer.cumulative_logprob += position[token_id].logprob
        if delta.prompt_logprobs is not None:
            self._prompt_logprobs = list(delta.prompt_logprobs)

    def abort(self) -> None:
        for answer in self._answers:
            if not answer.finished():
                self.add(Delta(answer.index, "", [], finish_reason="abort"))
                answer.routed_experts = self._generation.take_routed_experts(answer.index)

    def take(self, request_id: str, lora_request: LoRARequest | None) -> RequestOutput | None:
        """Return the output that is due, if any. Later deltas do not change it."""
        if not self._changed or (self._kind is RequestOutputKind.FINAL_ONLY and not self.finished):
            return None
        is_delta = self._kind is RequestOutputKind.DELTA
        shown = [each for each in self._answers if not is_delta or each.index in self._changed]
        output = RequestOutput(
            request_id=request_id,
            prompt=self._generation.prompt.text,
            prompt_token_ids=self._prompt_token_ids,
            prompt_logprobs=self._prompt_logprobs,
            outputs=list(map(copy, shown)),
            finished=self.finished,
            num_cached_tokens=self._generation.num_cached_tokens,
            lora_request=lora_request,
        )
        kept = slice(0 if is_delta else None)
        for answer in shown:
            answer.text, answer.token_ids = answer.text[kept], answer.token_ids[kept]
            answer.logprobs = None if answer.logprobs is None else answer.logprobs[kept]
        if is_delta:
            self._prompt_logprobs = None
        self._changed.clear()
        return output


class AsyncLLM:
    """An `LLM` for the tasks of one event loop, with the methods of vLLM's `AsyncLLM`."""

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        self._llm = LLM(model, **options)
        self._client = self._llm._client
        self._inboxes: dict[str, _Inbox] = {}  # of the open requests, by their ids
        self._exchanges: dict[str, Exchange] = {}  # of those that the engine has
        self._paused = False
        self._resumes_when_ready = False  # the pause came from `sleep`
        self._asleep: set[str] = set()
        self._changing = asyncio.Lock()

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs) -> Self:
        return cls(**vars(engine_args))

    async def generate(
        self,
        prompt: PromptType,
        sampling_params: SamplingParams,
        request_id: str,
        *,
        lora_request: LoRARequest | None = None,
        priority: int = 0,
    ) -> AsyncGenerator[RequestOutput]:
        """Yield outputs until one is `finished`. Closing or cancelling this aborts the request."""
        if checks.text("request_id", request_id) in self._inboxes:
            raise RequestError(f"The request_id {reprlib.repr(request_id)} is already in use.")
        if not isinstance(sampling_params, SamplingParams):
            raise RequestError(
                f"sampling_params must be a SamplingParams; got {reprlib.repr(sampling_params)}."
            )
        params, frontend = sampling_params.clone(), self._client.frontend
        inbox = self._inboxes[request_id] = asyncio.Queue()
        try:
            [request] = await asyncio.to_thread(
                self._llm._start, [prompt], frontend.prompt, params, lora_request
            )
            frontend.prioritize([request.generation], priority)
            request.generation.keeps_result = False
            answers = _Answers(request.generation, params)
            with closing(self._client.exchange([request.generation])) as exchange:
                if inbox.empty():
                    self._exchanges[request_id] = exchange
                    exchange.submit(Mailbox(inbox.put_nowait, asyncio.get_running_loop()))
                while not answers.finished:
                    mails = [await inbox.get(), *(inbox.get_nowait() for _ in range(inbox.qsize()))]
                    for mail in mails:
                        if mail is None:
                            answers.abort()
                            break
                        for _, update in exchange.read(mail):
                            if isinstance(update, GenerationError):
                                raise update
                            answers.add(update)
                    if output := answers.take(request_id, lora_request):
                        if output.finished:  # the caller may never ask for more
                            self._forget(request_id, inbox)
                        yield output
        finally:
            self._forget(request_id, inbox)

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """End open requests. Each yields a last output, whose `finish_reason` is "abort"."""
        for each in [request_id] if isinstance(request_id, str) else list(request_id):
            if inbox := self._inboxes.get(each):
                if exchange := self._exchanges.get(each):
                    exchange.cancel()
                inbox.put_nowait(None)

    async def pause_generation(self, *, mode: str = "abort", clear_cache: bool = True) -> None:
        """Stop generating until `resume_generation`. New requests wait.

        Open requests are aborted, finish first ("wait"), or go on after the pause ("keep").
        """
        async with self._changing:
            await self._pause(mode, checks.switch("clear_cache", clear_cache))
            self._resumes_when_ready = False

    async def resume_generation(self) -> None:
        """End a pause. This is refused while the model sleeps or lacks weights."""
        async with self._changing:
            await self._resume()

    async def is_paused(self) -> bool:
        return self._paused

    async def update_weights(self, weights: NamedArrays) -> None:
        """As `LLM.update_weights`. During a pause it waits for no request."""
        async with self._changing:
            await asyncio.to_thread(self._llm.update_weights, weights)
            await self._resume_if_ready()

    async def sleep(self, level: int = 1, mode: str = "abort") -> None:
        """Pause, and at level 1 or 2 free memory as `LLM.sleep` does.

        If no replica can sleep, the pause ends again.
        """
        level = checks.integer("level", level, 0, 2)
        async with self._changing:
            was_paused, was_asleep = self._paused, self._asleep
            self._resumes_when_ready |= mode in _PAUSE_MODES and not was_paused
            await self._pause(mode, clear_cache=level > 0)
            if not level:
                return
            self._asleep = {WEIGHTS, KV_CACHE}  # now, as it sleeps even if this task is cancelled
            try:
                await asyncio.to_thread(self._llm.sleep, level)
            except RequestError as error:
                if not isinstance(error, ReplicasDifferError):
                    self._asleep = was_asleep
                    if not was_paused:
                        await self._resume_if_ready()
                raise

    async def wake_up(self, tags: list[str] | None = None) -> None:
        """Take memory back. The pause of a `sleep` ends once the model is awake and whole."""
        async with self._changing:
            await asyncio.to_thread(self._llm.wake_up, tags)
            self._asleep -= set(tags or self._asleep)
            await self._resume_if_ready()

    async def is_sleeping(self) -> bool:
        return bool(self._asleep) or self._resumes_when_ready

    async def reset_prefix_cache(self) -> bool:
        return await asyncio.to_thread(self._llm.reset_prefix_cache)

    def get_tokenizer(self) -> Any:
        return self._llm.get_tokenizer()

    def shutdown(self) -> None:
        """Stop the engine and free its memory. Open requests raise EngineError."""
        self._llm.close()

    def _forget(self, request_id: str, inbox: _Inbox) -> None:
        if self._inboxes.get(request_id) is inbox:
            del self._inboxes[request_id]
            self._exchanges.pop(request_id, None)

    async def _pause(self, mode: str, clear_cache: bool) -> None:
        if mode not in _PAUSE_MODES:
            raise RequestError(f"mode must be one of {_PAUSE_MODES}; got {reprlib.repr(mode)}.")
        if mode == "abort":
            await self.abort(self._inboxes)
        self._paused = True  # now, since the engine pauses even if this task is cancelled
        await asyncio.to_thread(self._client.pause, wait=mode == "wait", clear_cache=clear_cache)

    async def _resume(self) -> None:
        await asyncio.to_thread(self._client.resume)
        self._paused = self._resumes_when_ready = False

    async def _resume_if_ready(self) -> None:
        if self._resumes_when_ready and not self._asleep:
            with suppress(RequestError):  # weights are still to come
                await self._resume()
