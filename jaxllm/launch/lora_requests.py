"""Loads the adapters that `LoRARequest`s name, and keeps them only while they are current."""

import os
import threading
import weakref
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from jaxllm.hub.adapter_files import stamp
from jaxllm.launch.adapters import Adapters
from jaxllm.launch.locks import KeyedLocks
from jaxllm.progress import phase
from jaxllm.types.errors import RequestError
from jaxllm.types.lora import AdapterArrays, LoRARequest
from jaxllm.types.requests import AdapterRef

type _Key = tuple[str, int, str]


class Lease:
    """Keeps an adapter loaded for as long as something refers to it.

    So an adapter that is superseded outlives the calls and streams that have yet to submit it.
    """

    def __init__(self, adapter: AdapterRef, adapters: Adapters) -> None:
        self.adapter = adapter
        weakref.finalize(self, adapters.release, adapter).atexit = False


class LoraRequests:
    """A thread-safe cache of the adapters that `LoRARequest`s name."""

    def __init__(self, adapters: Adapters) -> None:
        self._adapters = adapters
        self._loading = KeyedLocks()
        self._lock = threading.Lock()
        self._leases: dict[_Key, Lease] = {}

    def resolve(self, requests: Iterable[LoRARequest]) -> dict[LoRARequest, Lease | RequestError]:
        """Return a lease for each distinct request of one call, or the error of its load."""
        current = {request: self._current(request) for request in dict.fromkeys(requests)}
        resolved: dict[LoRARequest, Lease | RequestError] = {
            request: lease for request, lease in current.items() if lease
        }
        missing = [request for request in current if request not in resolved]
        if missing:
            self._adapters.check_enabled()
            in_use = set(map(_key, current))
            with phase("Loading adapters", len(missing), "adapter") as advance:
                for request in missing:
                    try:
                        resolved[request] = self._load(request, in_use)
                    except RequestError as error:
                        # A copy, because the traceback would hold this call's leases.
                        resolved[request] = RequestError(str(error))
                    advance(1)
        return resolved

    def _current(self, request: LoRARequest) -> Lease | None:
        lease = self._leases.get(_key(request))
        if lease is None or request.load_inplace:
            return None
        if request._arrays is not None:
            return lease
        folder = Path(lease.adapter.folder)
        with suppress(RequestError):
            # A relative path may have come to mean another folder. A hub id stays as it was.
            if os.path.isdir(os.path.expanduser(request.lora_path)):
                folder = self._adapters.fetch(request.lora_path)
            if not os.path.exists(folder) or stamp(folder) == lease.adapter.stamp:
                return lease
        return None

    def _load(self, request: LoRARequest, in_use: set[_Key]) -> Lease:
        key = _key(request)
        with self._loading[key]:
            if lease := self._current(request):  # another thread was first
                return lease
            with self._lock:
                self._leases.pop(key, None)  # stale, even if the load fails
            lease = Lease(
                self._adapters.read(request.lora_name, self._source(request)), self._adapters
            )
            with self._lock:
                for other in self._leases.copy().keys() - in_use:
                    if request.lora_name == other[0] or request.lora_int_id == other[1]:
                        self._leases.pop(other, None)
                self._leases[key] = lease
            return lease

    def _source(self, request: LoRARequest) -> Path | AdapterArrays:
        if (arrays := request._arrays) is None:
            return self._adapters.fetch(request.lora_path)
        # Once the request is gone nothing can name this adapter again, and a training loop makes
        # thousands. The engine gets another object, or it would keep this one alive.
        weakref.finalize(arrays, self._leases.pop, _key(request), None).atexit = False
        return replace(arrays)


def _key(request: LoRARequest) -> _Key:
    return request.lora_name, request.lora_int_id, request.lora_path
