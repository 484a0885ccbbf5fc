"""The Python interface, for scripts and notebooks. It follows vLLM's `LLM`."""

import inspect
import os
import reprlib
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import batched, islice
from numbers import Integral
from types import NoneType
from typing import Any, Self, cast

import msgspec

from jaxllm import progress
from jaxllm.config.options import EngineOptions
from jaxllm.frontend import Frontend, Generation, Prompt
from jaxllm.frontend.beams import BeamSearch
from jaxllm.frontend.pooling import Pooled, arguments
from jaxllm.garbage import collecting_rarely
from jaxllm.launch import Client
from jaxllm.launch.lora_requests import Lease, LoraRequests
from jaxllm.models.resolve import resolve
from jaxllm.types import checks
from jaxllm.types.arrays import NamedArrays, by_name
from jaxllm.types.beams import BeamSearchOutput, BeamSearchParams
from jaxllm.types.errors import GenerationError, JaxllmError, RequestError
from jaxllm.types.lora import LoRARequest
from jaxllm.types.neutral import GENERATE, takes_neutral
from jaxllm.types.outputs import Delta, RequestOutput
from jaxllm.types.pooling import (
    ClassificationOutput,
    ClassificationRequestOutput,
    EmbeddingOutput,
    EmbeddingRequestOutput,
    PoolingParams,
    ScoringOutput,
    ScoringRequestOutput,
)
from jaxllm.types.prompts import PromptType
from jaxllm.types.sampling import SamplingParams
from jaxllm.types.step import KV_CACHE, WEIGHTS

type Conversation = Sequence[Mapping[str, Any]]
type LoRARequests = LoRARequest | Sequence[LoRARequest | None] | None


@dataclass
class _Request:
    generation: Generation
    lora_request: LoRARequest | None
    lease: Lease | None  # keeps its adapter loaded
    failure: JaxllmError | None
    prompt_token_ids: list[int] | None  # for the output
    output: RequestOutput | None = None

    def finish(self) -> None:
        self.output = self.generation.result(self.prompt_token_ids)
        self.output.lora_request = self.lora_request


class LLM:
    """A model on its devices. `close()`, `with` or `del` frees their memory.

    `model` is a Hugging Face id or a folder. `options` are the command line's engine flags, such
    as `max_model_len=4096`.
    """

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        progress.show_log()
        config = resolve(EngineOptions.from_arguments(model=model, **options))
        self._client = Client.in_thread(Frontend(config, trusted=True))
        self._loras = LoraRequests(self._client.adapters)

    @takes_neutral(GENERATE)
    def generate(
        self,
        prompts: PromptType | Sequence[PromptType],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        use_tqdm: bool | Callable[..., Any] = True,
        lora_request: LoRARequests = None,
        priority: Sequence[int] | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Continue each prompt, all in one batch. The outputs are in the order of the prompts.

        If a request fails while it runs, or its adapter cannot be loaded, the others finish, and
        the `GenerationError` that is then raised has them in its `outputs`.
        """
        batch = _as_batch(prompts, element_of_one=Integral)
        prepare = partial(self._client.frontend.prompt, mm_processor_kwargs=mm_processor_kwargs)
        if priority is not None and not (
            isinstance(priority, Sized) and len(priority) == len(batch)
        ):
            raise RequestError(f"priority must have an integer for each of {len(batch)} prompts.")
        requests = self._start(batch, prepare, sampling_params, lora_request, bool(use_tqdm))
        for request, own in zip(requests, () if priority is None else priority, strict=False):
            self._client.frontend.prioritize([request.generation], own)
        return self._run(requests, use_tqdm)

    @takes_neutral(GENERATE)
    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        use_tqdm: bool | Callable[..., Any] = True,
        lora_request: LoRARequests = None,
        chat_template: str | None = None,
        chat_template_content_format: str = "auto",
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        *,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Answer one conversation or a list of them, as `generate` does prompts."""
        render = partial(
            self._client.frontend.render_chat,
            chat_template=chat_template,
            chat_template_content_format=chat_template_content_format,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            tools=tools,
            chat_template_kwargs=chat_template_kwargs,
            mm_processor_kwargs=mm_processor_kwargs,
        )
        batch = _as_batch(messages, element_of_one=Mapping)
        return self._run(
            self._start(batch, render, sampling_params, lora_request, bool(use_tqdm)), use_tqdm
        )

    def stream(
        self,
        prompt: PromptType | Conversation,
        sampling_params: SamplingParams | None = None,
        *,
        lora_request: LoRARequest | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
        **chat_options: Any,
    ) -> Generator[Delta]:
        """Yield the answer to one prompt or conversation as it grows. Leaving the loop ends it.

        `chat_options` are the keyword arguments of `chat` that shape a conversation's prompt.
        """
        frontend = self._client.frontend
        is_chat = isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], Mapping)
        _, *known = inspect.signature(frontend.render_chat).parameters
        known.remove("overflow")  # for a server, which can truncate
        if unknown := chat_options.keys() - known:
            raise RequestError(
                f"stream has no argument {min(unknown)!r}. Sampling settings go in SamplingParams, "
                f"and the options of a chat are: {', '.join(known)}."
            )
        if chat_options and not is_chat:
            raise RequestError(f"{min(chat_options)} is not an argument for a plain prompt.")
        prepare = partial(frontend.render_chat, **chat_options) if is_chat else frontend.prompt
        prepare = partial(prepare, mm_processor_kwargs=mm_processor_kwargs)
        [request] = self._start([prompt], prepare, sampling_params, lora_request)
        return self._deltas(request)

    def beam_search(
        self,
        prompts: PromptType | Sequence[PromptType],
        params: BeamSearchParams,
        lora_request: LoRARequests = None,
        use_tqdm: bool = False,
        concurrency_limit: int | None = None,
    ) -> list[BeamSearchOutput]:
        """Return the likeliest answers to each prompt, `concurrency_limit` prompts at a time."""
        frontend = self._client.frontend
        if not isinstance(params, BeamSearchParams):
            raise RequestError(f"params must be a BeamSearchParams; got {reprlib.repr(params)}.")
        batch = _as_batch(prompts, element_of_one=Integral)
        loras = _one_each("lora_request", lora_request, len(batch), LoRARequest, NoneType)
        size = max(1, len(batch)) if concurrency_limit is None else concurrency_limit
        searches = [
            BeamSearch(frontend.prompt(prompt), params, frontend.eos_token_ids, lora)
            for prompt, lora in zip(batch, loras, strict=True)
        ]
        groups = list(batched(searches, checks.integer("concurrency_limit", size, 1)))
        with progress.bar(
            "Searching", len(groups) * params.max_tokens, unit="token", disable=not use_tqdm
        ) as bar:
            for group in groups:
                for _ in range(params.max_tokens):
                    self._extend_beams(group, params)
                    bar.update()
        outputs = [BeamSearchOutput(search.result()) for search in searches]
        for output in outputs if frontend.pieces is not None else ():
            for beam in output.sequences:
                beam.text = frontend.decode(beam.tokens)
        return outputs

    def embed(
        self,
        prompts: PromptType | Sequence[PromptType],
        *,
        use_tqdm: bool | Callable[..., Any] = True,
        pooling_params: PoolingParams | Sequence[PoolingParams] | None = None,
        lora_request: LoRARequests = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        prompt_name: str | None = None,
    ) -> list[EmbeddingRequestOutput]:
        """Return each prompt's embedding. `prompt_name` puts one of the model's prompts first."""
        started = self._start_pooled(
            "embed", prompts, pooling_params, tokenization_kwargs, prompt_name
        )

        def output(each: Pooled) -> EmbeddingRequestOutput:
            embedding = EmbeddingOutput(each.vector().tolist())
            return EmbeddingRequestOutput(each.request_id, embedding, *_prompts_of(each))

        return self._pool([(each,) for each in started], output, lora_request, use_tqdm)

    def classify(
        self,
        prompts: PromptType | Sequence[PromptType],
        *,
        use_tqdm: bool | Callable[..., Any] = True,
        pooling_params: PoolingParams | Sequence[PoolingParams] | None = None,
        lora_request: LoRARequests = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> list[ClassificationRequestOutput]:
        """Return the probability of each of the model's labels, for each prompt."""
        started = self._start_pooled("classify", prompts, pooling_params, tokenization_kwargs)

        def output(each: Pooled) -> ClassificationRequestOutput:
            probs = ClassificationOutput(each.vector().tolist())
            return ClassificationRequestOutput(each.request_id, probs, *_prompts_of(each))

        return self._pool([(each,) for each in started], output, lora_request, use_tqdm)

    def score(
        self,
        data_1: str | Sequence[str],
        data_2: str | Sequence[str],
        /,
        *,
        use_tqdm: bool | Callable[..., Any] = True,
        pooling_params: PoolingParams | None = None,
        lora_request: LoRARequests = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        chat_template: str | None = None,
    ) -> list[ScoringRequestOutput]:
        """Score each document of `data_2` against the one query of `data_1`, or against its own.

        A cross-encoder reads each pair. An embedding model gives the cosine of the two embeddings.
        """
        frontend = self._client.frontend.pooling("score")
        queries, documents = (
            [checks.text("Each text to score", each) for each in _as_batch(given, NoneType)]
            for given in (data_1, data_2)
        )
        [params] = _one_each("pooling_params", pooling_params or PoolingParams(), 1, PoolingParams)
        settings = arguments.tokenization(tokenization_kwargs, chat_template=chat_template)
        scoring = frontend.start_scoring(queries, documents, params, settings)

        def output(*pair: Pooled) -> ScoringRequestOutput:
            score = ScoringOutput(scoring.score(pair))
            return ScoringRequestOutput(pair[-1].request_id, score, *_prompts_of(*pair))

        return self._pool(scoring.by_pair, output, lora_request, use_tqdm)

    def get_tokenizer(self) -> Any:
        """Return the model's transformers tokenizer."""
        return self._client.frontend.tokenizer

    def get_default_sampling_params(self) -> SamplingParams:
        """Return the settings of a call that gives none, with generation_config.json applied."""
        return self._client.frontend.default_sampling_params()

    def reset_prefix_cache(self) -> bool:
        """Forget the cached prompts. Returns whether that could be done."""
        return self._client.reset_prefix_cache()

    def update_weights(self, weights: NamedArrays) -> None:
        """Replace some or all weights with copies of arrays, given by their Hugging Face names.

        Requests that are under way finish first, on the old weights. The prefix cache is dropped.
        """
        self._client.update_weights(by_name(weights))

    def sleep(self, level: int = 1) -> None:
        """Free the devices' memory until `wake_up`. Requests that are under way finish first.

        Level 1 keeps the weights in host memory. Level 2 discards them, for `update_weights` to
        replace. Both keep the adapters and drop the KV cache.
        """
        if level not in (1, 2):
            raise RequestError(
                "level must be 1, which keeps the weights in host memory, or 2, which discards "
                f"them; got {reprlib.repr(level)}."
            )
        self._client.sleep(keep_weights=level == 1)

    def wake_up(self, tags: Sequence[str] | None = None) -> None:
        """Take the memory back: all of it, or that of "weights" or "kv_cache"."""
        known = [WEIGHTS, KV_CACHE]
        tags = known if tags is None else tags
        if (
            not isinstance(tags, list | tuple | set)
            or not tags
            or any(t not in known for t in tags)
        ):
            raise RequestError(
                f"tags must be None or a list with some of {known}; got {reprlib.repr(tags)}."
            )
        self._client.wake_up(list(tags))

    def close(self) -> None:
        """Stop the engine and free the devices' memory. Outputs stay valid."""
        self._client.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"LLM(model={self._client.config.options.model!r})"

    def _start(
        self,
        inputs: list[Any],
        prepare: Callable[[Any], Prompt],
        sampling_params: Any,
        lora_request: Any,
        shows_progress: bool = False,
    ) -> list[_Request]:
        """Prepare and check every request, so that a bad one is refused before any work is done."""
        self._client.frontend.check_generates()
        if sampling_params is None:
            sampling_params = self.get_default_sampling_params()
        count = len(inputs)
        all_params = _one_each("sampling_params", sampling_params, count, SamplingParams)
        loras = _one_each("lora_request", lora_request, count, LoRARequest, NoneType)
        adapters = self._loras.resolve(filter(None, loras))
        requests: list[_Request] = []
        # Only images take long enough for this bar to appear.
        options = {"unit": "prompt", "delay": 2, "leave": False, "disable": not shows_progress}
        with progress.interruptible(), progress.bar("Preparing", count, **options) as bar:
            for given, params, lora in zip(inputs, all_params, loras, strict=True):
                adapter = adapters.get(lora)
                lease, failure = (adapter, None) if isinstance(adapter, Lease) else (None, adapter)
                try:
                    prompt = prepare(given)
                    generation = self._client.frontend.start_parsed(
                        prompt, params, lease.adapter if lease else None
                    )
                except RequestError as error:
                    if count == 1:
                        raise
                    raise RequestError(f"Request at index {len(requests)}: {error}") from None
                token_ids = _plain_copy(prompt.token_ids)
                requests.append(_Request(generation, lora, lease, failure, token_ids))
                bar.update()
        _report_broken_adapters(requests)
        return requests

    @collecting_rarely()
    def _run(
        self, requests: list[_Request], use_tqdm: bool | Callable[..., Any]
    ) -> list[RequestOutput]:
        running = [request for request in requests if request.failure is None]
        generations = [request.generation for request in running]
        num_tokens = 0
        start = time.perf_counter()
        with (
            _bar(use_tqdm, len(generations)) as bar,
            closing(self._client.gather(generations)) as steps,
        ):
            for step in steps:
                ended = set()
                for index, item in step:
                    if isinstance(item, GenerationError):
                        running[index].failure = item
                        ended.add(index)
                        continue
                    num_tokens += len(item.token_ids)
                    if item.logprobs:  # now, or the devices would idle while all are built
                        generations[index].build_logprobs(item.index)
                    if item.finish_reason is not None and generations[index].finished:
                        ended.add(index)
                for index in ended:  # now, while the devices work on the others
                    if running[index].failure is None:
                        running[index].finish()
                if use_tqdm:
                    rate = num_tokens / (time.perf_counter() - start)
                    bar.set_postfix_str(f"{num_tokens} tokens, {rate:.1f} tokens/s", refresh=False)
                    bar.update(len(ended))
        if failures := {at: each.failure for at, each in enumerate(requests) if each.failure}:
            raise _batch_error(failures, [request.output for request in requests])
        return [request.output for request in requests if request.output]

    def _extend_beams(self, searches: Sequence[BeamSearch], params: BeamSearchParams) -> None:
        config = self._client.config
        count = min(2 * params.beam_width, config.model.vocab_size)
        step = SamplingParams(max_tokens=1, temperature=params.temperature, logprobs=count)
        prompts = {search: search.prompts(config.max_model_len) for search in searches}
        batch = [prompt for own in prompts.values() for prompt in own]
        loras = [search.lora_request for search, own in prompts.items() for _ in own]
        outputs = self._run(self._start(batch, lambda ready: ready, step, loras), use_tqdm=False)
        positions = (each for output in outputs for each in output.outputs[0].logprobs or ())
        for search, own in prompts.items():
            if own:
                search.advance(list(islice(positions, len(own))))

    def _start_pooled(
        self,
        task: str,
        prompts: Any,
        params: Any,
        tokenization: Any,
        prompt_name: str | None = None,
    ) -> list[Pooled]:
        frontend = self._client.frontend.pooling(task)
        inputs = list(map(arguments.text_or_prompt, _as_batch(prompts, element_of_one=Integral)))
        each = _one_each("pooling_params", params or PoolingParams(), len(inputs), PoolingParams)
        settings = arguments.tokenization(tokenization, prompt_name=prompt_name)
        with progress.interruptible():
            return frontend.start(inputs, each, settings)

    @collecting_rarely()
    def _pool[T](
        self,
        groups: Sequence[tuple[Pooled, ...]],
        output: Callable[..., T],
        lora_request: Any,
        use_tqdm: bool | Callable[..., Any],
    ) -> list[T]:
        """Run prompts, and make an output of each group of them. Groups may share a prompt."""
        loras = _one_each("lora_request", lora_request, len(groups), LoRARequest, NoneType)
        leases = self._loras.resolve(filter(None, loras))
        owners: dict[Pooled, list[int]] = {}
        for index, (group, lora) in enumerate(zip(groups, loras, strict=True)):
            if not isinstance(lease := leases.get(lora), Lease | None):
                raise RequestError(str(lease))
            for each in group:
                owners.setdefault(each, []).append(index)
                if loras[owners[each][0]] != lora:
                    raise RequestError("Documents that share a query need the same lora_request.")
                if lease is not None:
                    each.use_adapter(lease.adapter)
        running, outputs = list(owners), cast(list[T], [None] * len(groups))
        failures: dict[int, JaxllmError] = {}
        with (
            _bar(use_tqdm, len(running), "Processing") as bar,
            closing(self._client.stream(running)) as steps,
        ):
            for step in steps:
                for at, item in step:
                    for index in owners[running[at]]:
                        if isinstance(item, GenerationError):
                            failures[index] = item
                        elif all(each.finished for each in groups[index]):
                            outputs[index] = output(*groups[index])  # while the devices work
                bar.update(len(step))
        if failures:
            raise _batch_error(failures, outputs)
        return outputs

    def _deltas(self, request: _Request) -> Generator[Delta]:
        with closing(self._client.stream([request.generation])) as steps:
            for step in steps:
                for _, item in step:
                    if isinstance(item, GenerationError):
                        raise item
                    item.logprobs, item.prompt_logprobs = (
                        _built(item.logprobs),
                        _built(item.prompt_logprobs),
                    )
                    yield item


def _plain_copy(token_ids: list[int]) -> list[int] | None:
    """Copy token ids, or return None if any is not a Python int. It beats unpacking them later."""
    try:
        return msgspec.convert(token_ids, list[int])
    except msgspec.ValidationError:
        return None


def _prompts_of(*group: Pooled) -> tuple[list[int], int]:
    """Return the prompts' token ids end to end, and how many were cached."""
    first, *others = (each.prompt.token_ids[:] for each in group)
    return sum(others, first), sum(each.num_cached_tokens for each in group)


def _built[T](positions: Sequence[T] | None) -> list[T] | None:
    return None if positions is None else list(positions)


def _as_batch(inputs: Any, element_of_one: type) -> list[Any]:
    """Return one input or many as a list. A list of `element_of_one` is a single input."""
    if isinstance(inputs, str | bytes | Mapping) or not isinstance(inputs, Iterable):
        return [inputs]
    batch = inputs.tolist() if hasattr(inputs, "tolist") else list(inputs)
    return [batch] if batch and isinstance(batch[0], element_of_one) else batch


def _one_each(name: str, given: Any, count: int, *kinds: type) -> Sequence[Any]:
    """Return a value for each prompt, from an argument that has one for all or one for each."""
    if isinstance(given, kinds):
        return [given] * count
    kind = kinds[0].__name__
    is_list = isinstance(given, Sequence) and not isinstance(given, str)
    if not is_list or not all(isinstance(each, kinds) for each in given):
        raise RequestError(
            f"{name} must be a jaxllm.{kind}, or a list with one for each prompt; "
            f"got {reprlib.repr(given)}."
        )
    if len(given) != count:
        raise RequestError(
            f"{name} has {len(given)} entries for {count} prompts. "
            f"Give one for each, or a single {kind} for all."
        )
    return given


def _report_broken_adapters(requests: list[_Request]) -> None:
    """Refuse a call of which nothing can run. Otherwise warn now, since the batch may be long."""
    failures = [request.failure for request in requests if request.failure]
    if failures and len(failures) == len(requests):
        raise RequestError(str(failures[0]))
    for failure in dict.fromkeys(failures):
        progress.log.warning("An adapter's requests will fail, and the others run: %s", failure)


@contextmanager
def _bar(
    use_tqdm: bool | Callable[..., Any], total: int, title: str = "Generating"
) -> Iterator[Any]:
    make = partial(progress.bar, title, unit="prompt", disable=not use_tqdm)
    if callable(use_tqdm):
        make = partial(use_tqdm, desc=title)
    # With miniters 0 the token count moves even while no prompt finishes.
    with progress.interruptible(), make(total=total, miniters=0) as bar:
        yield bar


def _batch_error(failures: Mapping[int, JaxllmError], outputs: list[Any]) -> GenerationError:
    cause = str(failures[first := min(failures)]).rstrip(".")
    others = " The others are in this error's `outputs`." if len(failures) < len(outputs) else ""
    return GenerationError(
        f"{len(failures)} of {len(outputs)} requests failed, the first at index {first}: "
        f"{cause}.{others}",
        outputs,
    )
