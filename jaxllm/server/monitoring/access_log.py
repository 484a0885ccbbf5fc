"""The line that each request leaves in the log, on any transport."""

from jaxllm.progress import log
from jaxllm.server.options import ServerOptions


class AccessLog:
    def __init__(self, options: ServerOptions) -> None:
        self._is_off = options.disable_uvicorn_access_log
        paths = (options.disable_access_log_for_endpoints or "").split(",")
        self._quiet_paths = set(map(str.strip, paths))

    def write(
        self,
        *,
        peer: str | None,
        method: str,
        path: str,
        outcome: str,
        seconds: float,
        request_id: str | None,
    ) -> None:
        """Log a request. The path and the id are a client's text, so they are quoted and cut."""
        if not self._is_off and path not in self._quiet_paths:
            named = "" if request_id is None else f", request {request_id[:256]!r}"
            log.info("%s %s %r: %s in %.3f s%s", peer, method, path[:100], outcome, seconds, named)
