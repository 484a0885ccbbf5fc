"""The methods of jaxllm.v1.AdminService."""

from jaxllm.server.grpc.calls import GrpcCall
from jaxllm.server.grpc.requests import refuse_unknown_fields
from jaxllm.server.service import Service
from jaxllm.v1 import inference_pb2 as pb


class AdminService:
    def __init__(self, service: Service) -> None:
        self._service = service

    async def Sleep(self, request: pb.SleepRequest, call: GrpcCall) -> pb.EngineState:
        refuse_unknown_fields(request)
        await self._service.admin.sleep(request.level if request.HasField("level") else 1)
        return self._state()

    async def WakeUp(self, request: pb.WakeUpRequest, call: GrpcCall) -> pb.EngineState:
        refuse_unknown_fields(request)
        await self._service.admin.wake_up(list(request.tags))
        return self._state()

    async def Pause(self, request: pb.PauseRequest, call: GrpcCall) -> pb.EngineState:
        refuse_unknown_fields(request)
        await self._service.admin.pause(
            keep_requests=request.keep_requests, clear_cache=not request.keep_cache
        )
        return self._state()

    async def Resume(self, request: pb.ResumeRequest, call: GrpcCall) -> pb.EngineState:
        refuse_unknown_fields(request)
        await self._service.admin.resume()
        return self._state()

    async def UpdateWeights(
        self, request: pb.UpdateWeightsRequest, call: GrpcCall
    ) -> pb.EngineState:
        refuse_unknown_fields(request)
        await self._service.admin.update_weights(request.model_path)
        return self._state()

    async def GetEngineState(
        self, request: pb.GetEngineStateRequest, call: GrpcCall
    ) -> pb.EngineState:
        refuse_unknown_fields(request)
        return self._state()

    def _state(self) -> pb.EngineState:
        admin = self._service.admin
        return pb.EngineState(is_sleeping=admin.is_sleeping, is_paused=admin.is_paused)
