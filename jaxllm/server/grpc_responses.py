"""The frontend's outputs, as gRPC messages."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import asdict

import jaxllm
from jaxllm.config.declaring import INT32_MAX
from jaxllm.frontend import Generation
from jaxllm.frontend.tools import AnswerParser
from jaxllm.server.grpc_requests import Started, sampling_params
from jaxllm.server.service import Service
from jaxllm.types.outputs import CompletionOutput, Delta, PositionLogprobs, PromptLogprobs
from jaxllm.v1 import inference_pb2 as pb

MAX_TOKENS_ON_LOOP = 64  # a larger chunk, which only a late reader gets, is made on a thread

_FINISH_REASONS = {
    None: pb.FINISH_REASON_UNSPECIFIED,
    "stop": pb.FINISH_REASON_STOP,
    "length": pb.FINISH_REASON_LENGTH,
    "tool_calls": pb.FINISH_REASON_TOOL_CALLS,
}


def whole(started: Started) -> pb.GenerateResponse:
    generation, new_parser = started.generation, started.new_parser
    result = generation.result()
    return pb.GenerateResponse(
        choices=[
            _choice(started, output, new_parser() if new_parser else None)
            for output in result.outputs
        ],
        prompt_logprobs=_prompt_logprobs(generation, result.prompt_logprobs),
        usage=_usage(generation),
    )


class Chunks:
    """Makes one stream's chunks, in order."""

    def __init__(self, started: Started) -> None:
        self._started, new_parser = started, started.new_parser
        self._parsers = defaultdict[int, AnswerParser](new_parser) if new_parser else None
        self._unfinished = len(started.generation.requests)

    def of(self, delta: Delta) -> pb.GenerateChunk:
        generation = self._started.generation
        self._unfinished -= delta.finish_reason is not None
        parser = None if self._parsers is None else self._parsers[delta.index]
        return pb.GenerateChunk(
            delta=_choice(self._started, delta, parser),
            prompt_logprobs=_prompt_logprobs(generation, delta.prompt_logprobs),
            usage=None if self._unfinished else _usage(generation),
        )


def is_costly(delta: Delta) -> bool:
    return bool(delta.prompt_logprobs) or len(delta.token_ids) > MAX_TOKENS_ON_LOOP


def _usage(generation: Generation) -> pb.Usage:
    return pb.Usage(
        prompt_tokens=len(generation.prompt.token_ids),
        completion_tokens=generation.num_output_tokens,
        cached_tokens=generation.num_cached_tokens,
    )


def model_info(service: Service) -> pb.ModelInfo:
    frontend, config = service.frontend, service.frontend.config
    defaults = sampling_params(frontend, pb.SamplingParams())
    names = pb.SamplingParams.DESCRIPTOR.fields_by_name
    return pb.ModelInfo(
        model=config.options.model,
        max_model_len=config.max_model_len,
        vocab_size=config.model.vocab_size,
        has_tokenizer=not config.options.skip_tokenizer_init,
        has_chat_template=frontend.has_chat_template,
        default_sampling={name: getattr(defaults, name) for name in names},
        server_version=jaxllm.__version__,
        max_images=min(config.images.limit, INT32_MAX) if config.images else 0,
        served_names=service.model_names,
    )


def _choice(
    started: Started, output: CompletionOutput | Delta, parser: AnswerParser | None
) -> pb.Choice:
    choice = pb.Choice(
        index=output.index,
        text=output.text,
        token_ids=output.token_ids,
        finish_reason=_FINISH_REASONS[output.finish_reason],
    )
    if parser is not None:
        answer = parser.feed(output.text, output.finish_reason)
        choice.text, choice.reasoning = answer.content, answer.reasoning
        choice.finish_reason = _FINISH_REASONS[answer.finish_reason]
        for call in answer.tool_calls:
            choice.tool_calls.add(**asdict(call))
    if started.hides_reasoning:  # which its tokens would give away, and so would their logprobs
        choice.ClearField("reasoning")
        choice.ClearField("token_ids")
    elif output.logprobs:
        count = started.generation.requests[0].sampler.logprobs
        choice.logprobs.extend(_logprobs(output.token_ids, output.logprobs, count))
    if isinstance(output.stop_reason, str):
        choice.stop_string = output.stop_reason
    elif output.stop_reason is not None:
        choice.stop_token_id = output.stop_reason
    return choice


def _prompt_logprobs(
    generation: Generation, positions: PromptLogprobs | None
) -> Iterable[pb.TokenLogprobs] | None:
    if not positions:
        return None
    count = generation.requests[0].sampler.prompt_logprobs
    return _logprobs(generation.prompt.token_ids, positions, count)


def _logprobs(
    token_ids: Sequence[int], positions: Sequence[PositionLogprobs | None], count: int | None
) -> Iterable[pb.TokenLogprobs]:
    for token_id, position in zip(token_ids, positions, strict=True):
        if position is None:
            continue
        entries = {
            id: pb.Logprob(token_id=id, logprob=at.logprob, rank=at.rank, text=at.decoded_token)
            for id, at in position.items()
        }
        # A position holds one entry more than was asked for if its token is not a likeliest one.
        token = entries[token_id] if len(entries) == count else entries.pop(token_id)
        yield pb.TokenLogprobs(token=token, top=sorted(entries.values(), key=lambda e: e.rank))
