"""The HTTP transport, and the protocols over it."""

from jaxllm.server.http.server import HttpServer

__all__ = ["HttpServer"]
