"""The methods of `LLM` that embed, classify and score."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from itertools import chain
from numbers import Integral
from types import NoneType
from typing import Any, cast

from jaxllm import progress
from jaxllm.frontend.pooling import Pooled
from jaxllm.frontend.pooling.arguments import text_or_prompt, tokenization
from jaxllm.garbage import collecting_rarely
from jaxllm.launch.lora_requests import Lease
from jaxllm.llm.arguments import as_batch, one_each
from jaxllm.llm.batches import BatchRunner, LoRARequests, batch_error, progress_bar
from jaxllm.types import checks
from jaxllm.types.errors import GenerationError, JaxllmError, RequestError
from jaxllm.types.lora import LoRARequest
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

type _Group = tuple[Pooled, ...]  # the prompts of one output


class PoolingMethods(BatchRunner):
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

        def outputs(groups: list[_Group]) -> Iterator[EmbeddingRequestOutput]:
            for each, vector in _with_vectors(groups):
                embedding = EmbeddingOutput(vector)
                yield EmbeddingRequestOutput(each.request_id, embedding, *_prompt_of(each))

        return self._pool([(each,) for each in started], outputs, lora_request, use_tqdm)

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

        def outputs(groups: list[_Group]) -> Iterator[ClassificationRequestOutput]:
            for each, vector in _with_vectors(groups):
                probs = ClassificationOutput(vector)
                yield ClassificationRequestOutput(each.request_id, probs, *_prompt_of(each))

        return self._pool([(each,) for each in started], outputs, lora_request, use_tqdm)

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
            [checks.text("Each text to score", each) for each in as_batch(given, NoneType)]
            for given in (data_1, data_2)
        )
        [params] = one_each("pooling_params", pooling_params or PoolingParams(), 1, PoolingParams)
        settings = tokenization(tokenization_kwargs, chat_template=chat_template)
        scoring = frontend.start_scoring(queries, documents, params, settings)

        def outputs(pairs: list[_Group]) -> Iterator[ScoringRequestOutput]:
            for pair in pairs:
                score = ScoringOutput(scoring.score(pair))
                prompts, cached = zip(*map(_prompt_of, pair), strict=True)
                token_ids = list(chain.from_iterable(prompts))
                yield ScoringRequestOutput(pair[-1].request_id, score, token_ids, sum(cached))

        return self._pool(scoring.by_pair, outputs, lora_request, use_tqdm)

    @collecting_rarely()
    def _start_pooled(
        self,
        task: str,
        prompts: Any,
        params: Any,
        tokenization_kwargs: Any,
        prompt_name: str | None = None,
    ) -> list[Pooled]:
        frontend = self._client.frontend.pooling(task)
        inputs = list(map(text_or_prompt, as_batch(prompts, element_of_one=Integral)))
        each = one_each("pooling_params", params or PoolingParams(), len(inputs), PoolingParams)
        settings = tokenization(tokenization_kwargs, prompt_name=prompt_name)
        with progress.interruptible():
            return frontend.start(inputs, each, settings)

    @collecting_rarely()
    def _pool[T](
        self,
        groups: Sequence[_Group],
        outputs_of: Callable[[list[_Group]], Iterator[T]],
        lora_request: Any,
        use_tqdm: bool | Callable[..., Any],
    ) -> list[T]:
        """Run prompts, and make an output of each group of them. Groups may share a prompt."""
        loras = one_each("lora_request", lora_request, len(groups), LoRARequest, NoneType)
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
            progress_bar(use_tqdm, len(running), "Processing") as bar,
            closing(self._client.stream(running)) as steps,
        ):
            for step in steps:
                ended = []
                for at, item in step:
                    for index in owners[running[at]]:
                        if isinstance(item, GenerationError):
                            failures[index] = item
                        elif all(each.finished for each in groups[index]):
                            ended.append(index)
                made = outputs_of([groups[index] for index in ended])  # while the devices work
                for index, output in zip(ended, made, strict=True):
                    outputs[index] = output
                bar.update(len(step))
        if failures:
            raise batch_error(failures, outputs)
        return outputs


def _with_vectors(groups: list[_Group]) -> Iterator[tuple[Pooled, list[float]]]:
    alone = [each for (each,) in groups]
    return zip(alone, Pooled.lists(alone), strict=True)


def _prompt_of(each: Pooled) -> tuple[list[int], int]:
    """Return a prompt's token ids, and how many were cached."""
    return each.prompt.token_ids[:], each.num_cached_tokens
