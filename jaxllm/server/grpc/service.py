"""The calls of jaxllm.v1.InferenceService. Work that grows with a prompt runs off the loop."""

import asyncio
from functools import partial
from itertools import batched

from jaxllm.frontend import Overflow
from jaxllm.frontend.off_loop import SIZE_LIMITS, Lane, lanes_for
from jaxllm.server.admission import Admitted
from jaxllm.server.grpc import requests, responses
from jaxllm.server.grpc.calls import Call
from jaxllm.server.grpc.requests import Started, refuse_unknown_fields
from jaxllm.server.service import Service
from jaxllm.v1 import inference_pb2 as pb

_IDS_IN_A_CALL = 2**14  # protobuf holds the GIL while it copies them


class InferenceService:
    def __init__(self, service: Service) -> None:
        self._service = service

    async def Generate(self, request: pb.GenerateRequest, call: Call) -> bytes:
        async with self._service.admit(call.request_id) as admitted:
            started = await self._start(admitted, request, call)
            await admitted.complete([started.generation])
            deltas = started.generation.whole_deltas()
            return await admitted.join_paced(responses.whole(started), deltas)

    async def GenerateStream(self, request: pb.GenerateRequest, call: Call) -> None:
        # Not a generator: a cancelled one would hold its pages until it is garbage collected.
        async with self._service.admit(call.request_id) as admitted:
            started = await self._start(admitted, request, call)
            chunks = responses.Chunks(started)
            async for updates in admitted.stream([started.generation]):
                for _, delta in updates:
                    await call.context.write(await admitted.join_paced(chunks.of(delta), [delta]))

    async def Tokenize(self, request: pb.TokenizeRequest, call: Call) -> pb.TokenizeResponse:
        async with self._service.admit() as admitted:
            tokenize = partial(self._tokenize, request)
            return await admitted.prepare(
                tokenize, await _lanes(request, call.size), call.authorization
            )

    async def Detokenize(self, request: pb.DetokenizeRequest, call: Call) -> pb.DetokenizeResponse:
        async with self._service.admit() as admitted:
            decode = partial(requests.decode, self._service.frontend, request)
            text = await admitted.prepare(decode, lanes_for(call.size), call.authorization)
            return pb.DetokenizeResponse(text=text)

    async def GetModelInfo(self, request: pb.GetModelInfoRequest, call: Call) -> pb.ModelInfo:
        refuse_unknown_fields(request)
        return responses.model_info(self._service)

    async def LoadAdapter(
        self, request: pb.LoadAdapterRequest, call: Call
    ) -> pb.LoadAdapterResponse:
        refuse_unknown_fields(request)
        await self._service.adapters.load(request.name, request.source, replace=request.replace)
        return pb.LoadAdapterResponse()

    async def UnloadAdapter(
        self, request: pb.UnloadAdapterRequest, call: Call
    ) -> pb.UnloadAdapterResponse:
        refuse_unknown_fields(request)
        self._service.adapters.unload(request.name)
        return pb.UnloadAdapterResponse()

    async def ListAdapters(
        self, request: pb.ListAdaptersRequest, call: Call
    ) -> pb.ListAdaptersResponse:
        refuse_unknown_fields(request)
        loaded = self._service.client.adapters.list()
        return pb.ListAdaptersResponse(
            adapters=[pb.Adapter(name=each.name, source=each.source) for each in loaded]
        )

    async def _start(self, admitted: Admitted, request: pb.GenerateRequest, call: Call) -> Started:
        start = partial(requests.start, self._service, request)
        salt = request.cache_salt if request.HasField("cache_salt") else None
        return await admitted.prepare(
            start, await _lanes(request, call.size), call.authorization, salt
        )

    def _tokenize(self, request: pb.TokenizeRequest) -> pb.TokenizeResponse:
        frontend, options = self._service.frontend, self._service.options
        prompt = requests.prompt(frontend, options, request, Overflow.KEEP_ALL)
        response = pb.TokenizeResponse()
        for token_ids in batched(prompt.token_ids, _IDS_IN_A_CALL):
            response.token_ids.extend(token_ids)
        return response


async def _lanes(request: pb.GenerateRequest | pb.TokenizeRequest, size: int) -> list[Lane]:
    find = partial(requests.lanes, request, size)
    return find() if size <= SIZE_LIMITS[0] else await asyncio.to_thread(find)
