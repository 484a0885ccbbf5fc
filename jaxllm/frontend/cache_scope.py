"""The cache scope: which other requests the one being prepared may share caches with.

A hit shows, in counts or in time, that someone has sent the same prompt, image, schema or tools
before. So whatever is cached of a request is found only from within the same scope.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from functools import lru_cache
from hashlib import sha256
from typing import Any

from jaxllm.types.errors import RequestError

MAX_SALT_CHARACTERS = 1024

_scope = ContextVar("cache_scope", default=b"")


def current() -> bytes:
    return _scope.get()


@contextmanager
def narrowed(name: str) -> Iterator[None]:
    """Narrow the current scope to the requests that give the same name."""
    outer = sha256(current()).digest()
    token = _scope.set(sha256(outer + name.encode(errors="surrogatepass")).digest())
    try:
        yield
    finally:
        _scope.reset(token)


def salted(salt: object) -> AbstractContextManager[None]:
    """Narrow the current scope by a request's `cache_salt`, unless that is None."""
    if salt is None:
        return nullcontext()
    if not isinstance(salt, str) or not 1 <= len(salt) <= MAX_SALT_CHARACTERS:
        raise RequestError(  # without the salt, which is a secret
            f"cache_salt must be a string of 1 to {MAX_SALT_CHARACTERS} characters, or unset."
        )
    return narrowed(salt)


class ScopedCache[**P, T]:
    """An `lru_cache` whose entries are found only from the scope that made them."""

    def __init__(self, size: int, function: Callable[P, T]) -> None:
        def in_scope(scope: bytes, /, *args: Any, **kwargs: Any) -> T:
            return function(*args, **kwargs)

        self._cached = lru_cache(size)(in_scope)
        self.cache_clear = self._cached.cache_clear

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> T:
        call: Callable[..., T] = self._cached
        return call(current(), *args, **kwargs)


def scoped_cache[**P, T](size: int) -> Callable[[Callable[P, T]], ScopedCache[P, T]]:
    return lambda function: ScopedCache(size, function)
