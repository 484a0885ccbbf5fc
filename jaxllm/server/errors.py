"""The service's own errors. Each transport maps them, and those of jaxllm.types, to a status."""

from jaxllm.types.errors import EngineError, JaxllmError, UnknownAdapterError


class UnauthenticatedError(JaxllmError):
    """The key is missing or wrong: 401, UNAUTHENTICATED."""


class UnknownModelError(UnknownAdapterError):
    """`model` names neither the model nor an adapter: 404, NOT_FOUND."""


class OverloadedError(JaxllmError):
    """The queue is full: 429, RESOURCE_EXHAUSTED."""


class UnavailableError(EngineError):
    """The server is loading or stopping: 503, UNAVAILABLE."""


class SlowClientError(JaxllmError):
    """The client has stopped reading. A write would block, so its connection is best dropped."""
