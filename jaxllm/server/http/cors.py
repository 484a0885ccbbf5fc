"""CORS: which web pages a browser lets call this server."""

from aiohttp import web

from jaxllm.server.http.errors import HttpError
from jaxllm.server.options import ServerOptions

_ALWAYS_ALLOWED_HEADERS = ("accept", "accept-language", "content-language", "content-type")
_METHOD, _HEADERS = "Access-Control-Request-Method", "Access-Control-Request-Headers"


class Cors:
    def __init__(self, options: ServerOptions) -> None:
        self._origins = set(options.allowed_origins)
        self._methods = set(map(str.upper, options.allowed_methods))
        self._headers = {*map(str.lower, options.allowed_headers), *_ALWAYS_ALLOWED_HEADERS}
        self._credentials = options.allow_credentials

    def preflight(self, request: web.BaseRequest) -> web.Response | None:
        """Return the response to a preflight request, which needs no key, or None for others."""
        if request.method != "OPTIONS" or not {"Origin", _METHOD} <= request.headers.keys():
            return None
        method = request.headers[_METHOD]
        names = request.headers.get(_HEADERS, "").lower().replace(",", " ").split()
        for flag, allowed, values in (
            ("--allowed-origins", self._origins, [request.headers["Origin"]]),
            ("--allowed-methods", self._methods, [method]),
            ("--allowed-headers", self._headers, names),
        ):
            for value in values:
                if not _allows(allowed, value):
                    raise HttpError(400, f"The server's {flag} does not allow {value!r}.")
        return web.Response(
            headers={
                "Access-Control-Allow-Methods": method,
                "Access-Control-Allow-Headers": ", ".join(names),
                "Access-Control-Max-Age": "600",
            }
        )

    async def add_headers(self, request: web.BaseRequest, response: web.StreamResponse) -> None:
        any_origin = "*" in self._origins and not self._credentials  # browsers refuse the two
        if not any_origin:
            response.headers.add("Vary", "Origin")
        if (origin := request.headers.get("Origin")) and _allows(self._origins, origin):
            response.headers["Access-Control-Allow-Origin"] = "*" if any_origin else origin
            if self._credentials:
                response.headers["Access-Control-Allow-Credentials"] = "true"


def _allows(allowed: set[str], value: str) -> bool:
    """Return whether `value` is allowed, and safe to repeat in a header."""
    return value.isascii() and value.isprintable() and ("*" in allowed or value in allowed)
