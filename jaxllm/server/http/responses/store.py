"""Keeps responses in memory, for `previous_response_id` and for references to their items."""

import reprlib
import threading
from collections import OrderedDict, defaultdict
from typing import NamedTuple

from jaxllm.server.http.errors import HttpError

_ENTRY_BYTES = 512  # of the key and the table's own records
_SHORT = reprlib.Repr(maxstring=100)

type Owner = int | None  # the index of an API key


class Stored(NamedTuple):
    """A response, as JSON. It holds its whole conversation, so it outlives those before it."""

    messages: bytes  # the chat that it answers, without the instructions
    response: bytes

    @property
    def size(self) -> int:
        return len(self.messages) + len(self.response) + _ENTRY_BYTES


class ResponseStore:
    """A bounded store, in which each API key finds only its own responses. It is thread-safe.

    The key that holds the most gives up its least recently used, so that none can empty another's.
    """

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self._entries = defaultdict[Owner, OrderedDict[str, Stored]](OrderedDict)
        self._sizes = defaultdict[Owner, int](int)
        self._lock = threading.Lock()

    def put(self, owner: Owner, response_id: str, stored: Stored) -> None:
        if stored.size > self.max_bytes:
            return
        with self._lock:
            self._entries[owner][response_id] = stored
            self._sizes[owner] += stored.size
            while sum(self._sizes.values()) > self.max_bytes:
                largest = max(self._sizes, key=self._sizes.__getitem__)
                self._sizes[largest] -= self._entries[largest].popitem(last=False)[1].size

    def get(self, owner: Owner, response_id: str, param: str) -> Stored:
        with self._lock:
            self._check(owner, response_id, param)
            self._entries[owner].move_to_end(response_id)
            return self._entries[owner][response_id]

    def delete(self, owner: Owner, response_id: str) -> None:
        with self._lock:
            self._check(owner, response_id, "response_id")
            self._sizes[owner] -= self._entries[owner].pop(response_id).size

    def _check(self, owner: Owner, response_id: str, param: str) -> None:
        if response_id not in self._entries[owner]:
            raise HttpError(
                404,
                f"The response {_SHORT.repr(response_id)} is not stored. This server keeps the "
                f"latest {self.max_bytes / 2**20:g} MiB (--response-store-mb) in memory, each for "
                "its own API key. Send the whole conversation as input.",
                param=param,
            )
