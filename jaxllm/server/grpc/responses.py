"""The frontend's outputs, as gRPC messages.

Answers come serialized, in pieces that are each quick to make. Protobuf reads several messages in a
row as one, and joins their lists.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from itertools import batched

import jaxllm
from jaxllm.config.declaring import INT32_MAX
from jaxllm.frontend import Generation
from jaxllm.frontend.tools import AnswerParser
from jaxllm.server.grpc.requests import Started, sampling_params
from jaxllm.server.pacing import POSITIONS_IN_A_PIECE
from jaxllm.server.service import Service
from jaxllm.types.outputs import Delta, PositionLogprobs
from jaxllm.v1 import inference_pb2 as pb

_CHOICE_TAG = b"\x0a"  # field 1, with a length
_FINISH_REASONS = {
    None: pb.FINISH_REASON_UNSPECIFIED,
    "stop": pb.FINISH_REASON_STOP,
    "length": pb.FINISH_REASON_LENGTH,
    "tool_calls": pb.FINISH_REASON_TOOL_CALLS,
}


def whole(started: Started) -> Iterator[bytes]:
    """A GenerateResponse."""
    generation, new_parser = started.generation, started.new_parser
    for delta in generation.whole_deltas():
        yield from _fields(started, delta, new_parser() if new_parser else None)
    yield pb.GenerateResponse(usage=_usage(generation)).SerializeToString()


class Chunks:
    """Makes one stream's chunks, in order."""

    def __init__(self, started: Started) -> None:
        self._started, new_parser = started, started.new_parser
        self._parsers = defaultdict[int, AnswerParser](new_parser) if new_parser else None
        self._unfinished = len(started.generation.requests)

    def of(self, delta: Delta) -> Iterator[bytes]:
        """A GenerateChunk."""
        self._unfinished -= delta.finish_reason is not None
        parser = None if self._parsers is None else self._parsers[delta.index]
        yield from _fields(self._started, delta, parser)
        if not self._unfinished:
            yield pb.GenerateChunk(usage=_usage(self._started.generation)).SerializeToString()


def _fields(started: Started, delta: Delta, parser: AnswerParser | None) -> Iterator[bytes]:
    """Its choice and the prompt's logprobs, whose numbers are the same in both kinds of message."""
    generation = started.generation
    sampler, choice = generation.requests[0].sampler, _choice(started, delta, parser)
    parts = [choice.SerializeToString()]
    if delta.logprobs and not started.hides_reasoning:
        for some in _logprobs(delta.token_ids, delta.logprobs, sampler.logprobs):
            parts.append(pb.Choice(logprobs=some).SerializeToString())
            yield b""  # a chance to pause: the length must come first
    yield _CHOICE_TAG + _varint(sum(map(len, parts)))
    yield from parts
    if scores := delta.prompt_logprobs:
        for some in _logprobs(generation.prompt.token_ids, scores, sampler.prompt_logprobs):
            yield pb.GenerateResponse(prompt_logprobs=some).SerializeToString()


def _varint(number: int) -> bytes:
    """Seven bits in each byte, the lowest first. The top bit says that another follows."""
    if number < 0x80:
        return bytes([number])
    return bytes([number & 0x7F | 0x80]) + _varint(number >> 7)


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


def _choice(started: Started, output: Delta, parser: AnswerParser | None) -> pb.Choice:
    """Without its logprobs."""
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
    if isinstance(output.stop_reason, str):
        choice.stop_string = output.stop_reason
    elif output.stop_reason is not None:
        choice.stop_token_id = output.stop_reason
    return choice


def _logprobs(
    token_ids: Iterable[int], positions: Iterable[PositionLogprobs | None], count: int | None
) -> Iterator[tuple[pb.TokenLogprobs, ...]]:
    pairs = zip(token_ids, positions, strict=True)
    made = (_position(id, position, count) for id, position in pairs if position is not None)
    return batched(made, POSITIONS_IN_A_PIECE)


def _position(token_id: int, position: PositionLogprobs, count: int | None) -> pb.TokenLogprobs:
    entries = {
        id: pb.Logprob(token_id=id, logprob=at.logprob, rank=at.rank, text=at.decoded_token)
        for id, at in position.items()
    }
    # A position holds one entry more than was asked for if its token is not a likeliest one.
    token = entries[token_id] if len(entries) == count else entries.pop(token_id)
    return pb.TokenLogprobs(token=token, top=sorted(entries.values(), key=lambda e: e.rank))
