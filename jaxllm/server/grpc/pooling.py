"""The endpoints of Embed, Classify, Score and Rerank.

A response comes as one serialized message for each result, which protobuf reads as one.
"""

from collections.abc import Callable, Iterator
from typing import Any, cast

from jaxllm.config.pooling import PoolingTask
from jaxllm.frontend import Prompt
from jaxllm.frontend.pooling import Pooled, Scoring, Tokenization
from jaxllm.server import pooling
from jaxllm.server.endpoint import ParsedRequest, Reply
from jaxllm.server.grpc.requests import refuse_unknown_fields
from jaxllm.server.pooling import PooledReply
from jaxllm.server.service import Service
from jaxllm.types import checks
from jaxllm.types.errors import RequestError
from jaxllm.types.pooling import PoolingParams
from jaxllm.v1 import inference_pb2 as pb

type Request = pb.EmbedRequest | pb.ClassifyRequest | pb.ScoreRequest | pb.RerankRequest


class PoolingEndpoint[Body: Request]:
    """The `Endpoint` of one of this file's functions."""

    def __init__(self, service: Service, prepare: Callable[[Service, Body], Reply]) -> None:
        self._service, self._prepare = service, prepare

    def parse(self, body: Body) -> ParsedRequest[Reply]:
        refuse_unknown_fields(body)
        refuse_unknown_fields(options := body.options)
        salt = options.cache_salt if options.HasField("cache_salt") else None
        return ParsedRequest(lambda: self._prepare(self._service, body), cache_salt=salt)


def embed(service: Service, request: pb.EmbedRequest) -> Reply:
    started = _start(service, "embed", request)

    def pieces() -> Iterator[bytes]:
        for each in started:
            embedding = pb.Embedding(values=each.vector().tolist())
            yield pb.EmbedResponse(embeddings=[embedding]).SerializeToString()
        yield pb.EmbedResponse(usage=_usage(started)).SerializeToString()

    return PooledReply(started, pieces())


def classify(service: Service, request: pb.ClassifyRequest) -> Reply:
    started = _start(service, "classify", request)
    labels = service.frontend.pooling("classify").config.labels

    def pieces() -> Iterator[bytes]:
        for probs in map(Pooled.vector, started):
            result = pb.Classification(label=labels[probs.argmax()], probs=probs.tolist())
            yield pb.ClassifyResponse(classifications=[result]).SerializeToString()
        yield pb.ClassifyResponse(usage=_usage(started)).SerializeToString()

    return PooledReply(started, pieces())


def score(service: Service, request: pb.ScoreRequest) -> Reply:
    pooling.check_count("queries", len(request.queries))
    scoring = _start_scoring(service, request, list(request.queries))

    def pieces() -> Iterator[bytes]:
        for pair in scoring.by_pair:
            yield pb.ScoreResponse(scores=[scoring.score(pair)]).SerializeToString()
        yield pb.ScoreResponse(usage=_usage(scoring.generations)).SerializeToString()

    return PooledReply(scoring.generations, pieces())


def rerank(service: Service, request: pb.RerankRequest) -> Reply:
    top_n = checks.integer("top_n", request.top_n, 0)
    scoring = _start_scoring(service, request, [request.query])

    def pieces() -> Iterator[bytes]:
        for index, value in scoring.ranking(top_n):
            result = pb.RankedDocument(index=index, score=value)
            yield pb.RerankResponse(results=[result]).SerializeToString()
        yield pb.RerankResponse(usage=_usage(scoring.generations)).SerializeToString()

    return PooledReply(scoring.generations, pieces())


def _start(
    service: Service, task: PoolingTask, request: pb.EmbedRequest | pb.ClassifyRequest
) -> list[Pooled]:
    if request.texts and request.token_ids:
        raise RequestError("Set texts or token_ids, not both.")
    pooling.check_count("texts or token_ids", len(request.texts) + len(request.token_ids))
    inputs: list[str | Prompt] = list(request.texts)
    for each in request.token_ids:
        refuse_unknown_fields(each)
        inputs.append(Prompt(cast(list[int], each.ids)))  # copied once its length is checked
    options = request.options
    return pooling.start(service, options, task, inputs, *_settings(options))


def _start_scoring(
    service: Service, request: pb.ScoreRequest | pb.RerankRequest, queries: list[str]
) -> Scoring:
    pooling.check_count("documents", len(request.documents))
    options = request.options
    instruction = request.instruction if request.HasField("instruction") else None
    settings = _settings(
        options,
        max_tokens_per_query=request.max_tokens_per_query,
        max_tokens_per_doc=request.max_tokens_per_doc,
        chat_template_kwargs=pooling.template_variables(instruction, None),
    )
    documents = list(request.documents)
    return pooling.start_scoring(service, options, queries, documents, *settings)


def _settings(options: pb.PoolingOptions, **more: Any) -> tuple[PoolingParams, Tokenization]:
    given = {field.name: value for field, value in options.ListFields()}
    params = PoolingParams(
        use_activation=given.get("use_activation"), dimensions=given.get("dimensions")
    )
    return params, Tokenization(
        truncate_prompt_tokens=given.get("truncate_prompt_tokens"),
        truncation_side="left" if options.truncation_side == pb.TRUNCATION_SIDE_LEFT else "right",
        add_special_tokens=given.get("add_special_tokens", True),
        prompt_name=given.get("prompt_name"),
        **more,
    )


def _usage(started: list[Pooled]) -> pb.Usage:
    total, cached = pooling.count_tokens(started)
    return pb.Usage(prompt_tokens=total, cached_tokens=cached)
