"""The API keys that a server accepts."""

import hmac
from collections.abc import Iterable

from jaxllm.server.errors import UnauthenticatedError


class ApiKeys:
    def __init__(self, keys: Iterable[str]) -> None:
        self._keys = [_as_bytes(key) for key in keys]

    def check(self, authorization: str | None) -> int | None:
        """Return the index of the header's key, or None if the server has no keys.

        Raises UnauthenticatedError if the key is missing or wrong.
        """
        if not self._keys:
            return None
        scheme, _, key = (authorization or "").partition(" ")
        matches = [hmac.compare_digest(_as_bytes(key.strip()), each) for each in self._keys]
        if scheme.lower() != "bearer" or not any(matches):
            problem = "The API key is wrong" if authorization else "This server needs an API key"
            raise UnauthenticatedError(f"{problem}. Send it as `Authorization: Bearer KEY`.")
        return matches.index(True)


def _as_bytes(key: str) -> bytes:
    return key.encode(errors="surrogatepass")
