"""Reads vLLM's `--kv-events-config`."""

import re
from typing import Annotated, Any, Literal

import msgspec

from jaxllm.config.declaring import INT32_MAX, with_flag
from jaxllm.types.errors import ConfigError

type _Count = Annotated[int, msgspec.Meta(ge=0, le=INT32_MAX)]

_TCP = re.compile(r"(tcp://\S+):([0-9]{1,5})")
_MAX_PORT = 65535


class KVEventsConfig(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    enable_kv_cache_events: bool = False
    publisher: Literal["null", "zmq"] | None = None
    endpoint: str = "tcp://*:5557"
    replay_endpoint: str | None = None
    buffer_steps: _Count = 10_000  # batches kept for replay
    hwm: _Count = 100_000  # batches kept for a slow subscriber; 0 is no limit
    max_queue_size: _Count = 100_000  # batches that wait to be sent; 0 is no limit
    topic: str = ""


def parse_kv_events(given: dict[str, Any] | None, num_ranks: int) -> KVEventsConfig | None:
    """Return the settings if events are to be published, and otherwise None."""
    try:
        config = msgspec.convert(given or {}, KVEventsConfig)
    except msgspec.ValidationError as error:
        known = ", ".join(KVEventsConfig.__struct_fields__)
        raise _error(f"{error}. The settings are: {known}") from None
    if not config.enable_kv_cache_events:
        if given and "enable_kv_cache_events" not in given and config.publisher != "null":
            raise _error('Add "enable_kv_cache_events": true, or nothing would be published')
        return None
    for endpoint in (config.endpoint, config.replay_endpoint):
        if endpoint is not None:
            endpoint_of_rank(endpoint, num_ranks - 1)
    return None if config.publisher == "null" else config


def endpoint_of_rank(endpoint: str, rank: int) -> str:
    """Return a data-parallel rank's own address. As in vLLM, the rank is added to a port."""
    if endpoint.startswith("ipc://") and "\0" not in endpoint:
        return f"{endpoint}_dp{rank}" if rank else endpoint
    if (tcp := _TCP.fullmatch(endpoint)) and 0 < int(tcp[2]) <= _MAX_PORT - rank:
        return f"{tcp[1]}:{int(tcp[2]) + rank}"
    raise _error(
        f"{endpoint[:100]!r} must be ipc://PATH, or tcp://HOST:PORT with a port from 1 to "
        f"{_MAX_PORT - rank}"
    )


def _error(problem: str) -> ConfigError:
    return ConfigError(f"{with_flag('kv_events_config')}: {problem}.")
