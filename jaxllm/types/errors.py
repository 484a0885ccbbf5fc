"""Errors meant for users: each message names the cause and the way out."""

from collections.abc import Iterable
from typing import Any


class JaxllmError(Exception):
    """The base of every error that jaxllm raises on purpose."""


class ConfigError(JaxllmError, ValueError):
    """The options, the model's files or the machine do not allow a start."""


class RequestError(JaxllmError, ValueError):
    """A request is invalid. The engine keeps serving."""


class UnknownAdapterError(RequestError):
    """No adapter of this name is loaded."""


class AdapterExistsError(RequestError):
    """An adapter of this name is already loaded."""


class GenerationError(JaxllmError, RuntimeError):
    """A valid request failed while it ran. The engine keeps serving.

    From `generate` and `chat`, `outputs` has each prompt's `RequestOutput`, or None if it failed.
    """

    def __init__(self, message: str, outputs: Iterable[Any] = ()) -> None:
        super().__init__(message)
        self.outputs = list(outputs)  # untyped, as the module of RequestOutput depends on this one


class EngineError(JaxllmError, RuntimeError):
    """The engine is closed or has died, and serves nothing more."""
