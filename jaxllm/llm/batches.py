"""Runs a batch of prompts to its end, for the methods of `LLM`."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from types import NoneType
from typing import Any

import msgspec

from jaxllm import progress
from jaxllm.frontend import Generation, Prompt
from jaxllm.garbage import collecting_rarely
from jaxllm.launch import Client
from jaxllm.launch.lora_requests import Lease, LoraRequests
from jaxllm.llm.arguments import one_each
from jaxllm.types.errors import GenerationError, JaxllmError, RequestError
from jaxllm.types.lora import LoRARequest
from jaxllm.types.outputs import RequestOutput
from jaxllm.types.sampling import SamplingParams

type LoRARequests = LoRARequest | Sequence[LoRARequest | None] | None


@dataclass
class Request:
    generation: Generation
    lora_request: LoRARequest | None
    lease: Lease | None  # keeps its adapter loaded
    failure: JaxllmError | None
    prompt_token_ids: list[int] | None  # for the output
    output: RequestOutput | None = None

    def finish(self) -> None:
        self.output = self.generation.result(self.prompt_token_ids)
        self.output.lora_request = self.lora_request


class BatchRunner:
    """The part of `LLM` that its methods share."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._loras = LoraRequests(client.adapters)

    def get_default_sampling_params(self) -> SamplingParams:
        """Return the settings of a call that gives none, with generation_config.json applied."""
        return self._client.frontend.default_sampling_params()

    def _start(
        self,
        inputs: list[Any],
        prepare: Callable[[Any], Prompt],
        sampling_params: Any,
        lora_request: Any,
        shows_progress: bool = False,
    ) -> list[Request]:
        """Prepare and check every request, so that a bad one is refused before any work is done."""
        self._client.frontend.check_generates()
        if sampling_params is None:
            sampling_params = self.get_default_sampling_params()
        count = len(inputs)
        all_params = one_each("sampling_params", sampling_params, count, SamplingParams)
        loras = one_each("lora_request", lora_request, count, LoRARequest, NoneType)
        adapters = self._loras.resolve(filter(None, loras))
        requests: list[Request] = []
        # Only images take long enough for this bar to appear.
        new_bar = partial(progress.bar, unit="prompt", delay=2, leave=False)
        with (
            progress.interruptible(),
            new_bar("Preparing", count, disable=not shows_progress) as bar,
        ):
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
                requests.append(Request(generation, lora, lease, failure, token_ids))
                bar.update()
        _report_broken_adapters(requests)
        return requests

    @collecting_rarely()
    def _run(
        self, requests: list[Request], use_tqdm: bool | Callable[..., Any]
    ) -> list[RequestOutput]:
        running = [request for request in requests if request.failure is None]
        generations = [request.generation for request in running]
        num_tokens = 0
        start = time.perf_counter()
        with (
            progress_bar(use_tqdm, len(generations)) as bar,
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
            raise batch_error(failures, [request.output for request in requests])
        return [request.output for request in requests if request.output]


def _plain_copy(token_ids: list[int]) -> list[int] | None:
    """Copy token ids, or return None if any is not a Python int. It beats unpacking them later."""
    try:
        return msgspec.convert(token_ids, list[int])
    except msgspec.ValidationError:
        return None


def _report_broken_adapters(requests: list[Request]) -> None:
    """Refuse a call of which nothing can run. Otherwise warn now, since the batch may be long."""
    failures = [request.failure for request in requests if request.failure]
    if failures and len(failures) == len(requests):
        raise RequestError(str(failures[0]))
    for failure in dict.fromkeys(failures):
        progress.log.warning("An adapter's requests will fail, and the others run: %s", failure)


@contextmanager
def progress_bar(
    use_tqdm: bool | Callable[..., Any], total: int, title: str = "Generating"
) -> Iterator[Any]:
    make = partial(progress.bar, title, unit="prompt", disable=not use_tqdm)
    if callable(use_tqdm):
        make = partial(use_tqdm, desc=title)
    # With miniters 0 the token count moves even while no prompt finishes.
    with progress.interruptible(), make(total=total, miniters=0) as bar:
        yield bar


def batch_error(failures: Mapping[int, JaxllmError], outputs: list[Any]) -> GenerationError:
    cause = str(failures[first := min(failures)]).rstrip(".")
    others = " The others are in this error's `outputs`." if len(failures) < len(outputs) else ""
    return GenerationError(
        f"{len(failures)} of {len(outputs)} requests failed, the first at index {first}: "
        f"{cause}.{others}",
        outputs,
    )
