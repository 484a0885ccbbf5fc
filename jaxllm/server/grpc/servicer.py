"""The methods of jaxllm.v1.InferenceService."""

from functools import partial
from itertools import batched

import jaxllm
from jaxllm.config.declaring import INT32_MAX
from jaxllm.frontend import Overflow
from jaxllm.server.endpoint import ParsedRequest
from jaxllm.server.grpc import pooling, requests
from jaxllm.server.grpc.calls import GrpcCall
from jaxllm.server.grpc.generate import GenerateEndpoint
from jaxllm.server.grpc.requests import refuse_unknown_fields
from jaxllm.server.service import Service
from jaxllm.v1 import inference_pb2 as pb

_IDS_IN_A_CALL = 2**14  # protobuf holds the GIL while it copies them


class InferenceService:
    def __init__(self, service: Service) -> None:
        self._service = service

    async def Generate(self, request: pb.GenerateRequest, call: GrpcCall) -> bytes:
        await self._service.generate(GenerateEndpoint(self._service, streamed=False), call)
        return call.response

    async def GenerateStream(self, request: pb.GenerateRequest, call: GrpcCall) -> None:
        # Not a generator: a cancelled one would hold its pages until it is garbage collected.
        await self._service.generate(GenerateEndpoint(self._service, streamed=True), call)

    async def Embed(self, request: pb.EmbedRequest, call: GrpcCall) -> bytes:
        await self._service.generate(pooling.PoolingEndpoint(self._service, pooling.embed), call)
        return call.response

    async def Classify(self, request: pb.ClassifyRequest, call: GrpcCall) -> bytes:
        await self._service.generate(pooling.PoolingEndpoint(self._service, pooling.classify), call)
        return call.response

    async def Score(self, request: pb.ScoreRequest, call: GrpcCall) -> bytes:
        await self._service.generate(pooling.PoolingEndpoint(self._service, pooling.score), call)
        return call.response

    async def Rerank(self, request: pb.RerankRequest, call: GrpcCall) -> bytes:
        await self._service.generate(pooling.PoolingEndpoint(self._service, pooling.rerank), call)
        return call.response

    async def Tokenize(self, request: pb.TokenizeRequest, call: GrpcCall) -> pb.TokenizeResponse:
        def parse(body: pb.TokenizeRequest) -> ParsedRequest[pb.TokenizeResponse]:
            return ParsedRequest(partial(self._tokenize, body), requests.image_urls(body))

        return await self._service.compute(parse, call)

    async def Detokenize(
        self, request: pb.DetokenizeRequest, call: GrpcCall
    ) -> pb.DetokenizeResponse:
        def parse(body: pb.DetokenizeRequest) -> ParsedRequest[str]:
            return ParsedRequest(partial(requests.decode, self._service.frontend, body))

        return pb.DetokenizeResponse(text=await self._service.compute(parse, call))

    async def GetModelInfo(self, request: pb.GetModelInfoRequest, call: GrpcCall) -> pb.ModelInfo:
        refuse_unknown_fields(request)
        return _model_info(self._service)

    async def LoadAdapter(
        self, request: pb.LoadAdapterRequest, call: GrpcCall
    ) -> pb.LoadAdapterResponse:
        refuse_unknown_fields(request)
        await self._service.adapters.load(request.name, request.source, replace=request.replace)
        return pb.LoadAdapterResponse()

    async def UnloadAdapter(
        self, request: pb.UnloadAdapterRequest, call: GrpcCall
    ) -> pb.UnloadAdapterResponse:
        refuse_unknown_fields(request)
        self._service.adapters.unload(request.name)
        return pb.UnloadAdapterResponse()

    async def ListAdapters(
        self, request: pb.ListAdaptersRequest, call: GrpcCall
    ) -> pb.ListAdaptersResponse:
        refuse_unknown_fields(request)
        loaded = self._service.client.adapters.list()
        return pb.ListAdaptersResponse(
            adapters=[pb.Adapter(name=each.name, source=each.source) for each in loaded]
        )

    def _tokenize(self, request: pb.TokenizeRequest) -> pb.TokenizeResponse:
        frontend, options = self._service.frontend, self._service.options
        prompt = requests.prompt(frontend, options, request, Overflow.KEEP_ALL)
        response = pb.TokenizeResponse()
        for token_ids in batched(prompt.token_ids, _IDS_IN_A_CALL):
            response.token_ids.extend(token_ids)
        return response


def _model_info(service: Service) -> pb.ModelInfo:
    frontend, config = service.frontend, service.frontend.config
    defaults = requests.sampling_params(frontend, pb.SamplingParams())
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
        task=config.pooling.task if config.pooling else "generate",
    )
