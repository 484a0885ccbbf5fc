"""The HTTP routes that need the admin key. All but the update have vLLM's paths."""

import reprlib

import msgspec
from aiohttp import web

from jaxllm.server.admin import Admin
from jaxllm.server.service import Service
from jaxllm.types.errors import RequestError


class _Update(msgspec.Struct, forbid_unknown_fields=True):
    model_path: str


class AdminRoutes:
    def __init__(self, service: Service) -> None:
        self._service = service

    def under(self, prefix: str) -> list[web.RouteDef]:
        if not self._service.options.enable_admin_api:
            return []
        return [
            web.post(f"{prefix}/sleep", self._sleep),
            web.post(f"{prefix}/wake_up", self._wake_up),
            web.get(f"{prefix}/is_sleeping", self._is_sleeping),
            web.post(f"{prefix}/pause", self._pause),
            web.post(f"{prefix}/resume", self._resume),
            web.get(f"{prefix}/is_paused", self._is_paused),
            web.post(f"{prefix}/update_weights_from_disk", self._update_weights),
        ]

    def owns(self, handler: object) -> bool:
        return getattr(handler, "__self__", None) is self

    async def _sleep(self, request: web.Request) -> web.Response:
        _choice(request, "mode", "wait")
        await self._admin(request, "level", "mode").sleep(int(_choice(request, "level", "1", "2")))
        return web.Response()

    async def _wake_up(self, request: web.Request) -> web.Response:
        await self._admin(request, "tags").wake_up(request.query.getall("tags", []))
        return web.Response()

    async def _is_sleeping(self, request: web.Request) -> web.Response:
        return web.json_response({"is_sleeping": self._admin(request).is_sleeping})

    async def _pause(self, request: web.Request) -> web.Response:
        await self._admin(request, "mode", "clear_cache").pause(
            keep_requests=_choice(request, "mode", "wait", "keep") == "keep",
            clear_cache=_choice(request, "clear_cache", "true", "false") == "true",
        )
        return web.json_response({"status": "paused"})

    async def _resume(self, request: web.Request) -> web.Response:
        await self._admin(request).resume()
        return web.json_response({"status": "resumed"})

    async def _is_paused(self, request: web.Request) -> web.Response:
        return web.json_response({"is_paused": self._admin(request).is_paused})

    async def _update_weights(self, request: web.Request) -> web.Response:
        try:
            update = msgspec.json.decode(await request.read(), type=_Update)
        except (msgspec.DecodeError, UnicodeError, web.HTTPRequestEntityTooLarge) as error:
            raise RequestError(f'The body must be {{"model_path": FOLDER}}: {error}') from None
        await self._admin(request).update_weights(update.model_path)
        return web.json_response({"status": "updated"})

    def _admin(self, request: web.Request, *parameters: str) -> Admin:
        """Return the admin of a server that is ready, if the query has only these parameters."""
        self._service.check_ready()
        if unknown := request.query.keys() - set(parameters):
            known = ", ".join(parameters) or "none"
            raise RequestError(f"Unknown parameter {reprlib.repr(min(unknown))}. It has: {known}.")
        return self._service.admin


def _choice(request: web.Request, name: str, *choices: str) -> str:
    """Return a parameter of the query. The first choice is its default."""
    if (value := request.query.get(name, choices[0]).lower()) not in choices:
        raise RequestError(f"{name} must be {' or '.join(choices)}; got {reprlib.repr(value)}.")
    return value
