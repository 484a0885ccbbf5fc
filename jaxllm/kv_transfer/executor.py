"""Gives an executor, on this host or on several, a way to other engines."""

import ipaddress
import os
import socket
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import ExitStack
from pathlib import Path
from typing import Any, cast

from msgspec import structs

from jaxllm import environment
from jaxllm.cluster.wire import resolve_address, secret_for
from jaxllm.config.engine import EngineConfig
from jaxllm.config.kv_transfer import DEFAULT_PORT, MAX_PORT, KVTransferConfig, transfer_error
from jaxllm.kv_transfer.identity import Identity, digests_of
from jaxllm.kv_transfer.link import Slots
from jaxllm.kv_transfer.receiver import Receiver
from jaxllm.kv_transfer.sender import Sender
from jaxllm.progress import log
from jaxllm.types.errors import ConfigError, RequestError
from jaxllm.types.kv_transfer import Address, Fetch, Fetched, Loan, Returned, TransferCapacity
from jaxllm.types.step import Executor, Fallible


class ConnectedExecutor:
    """Implements `Connector`, and leaves to another executor all that it does not define."""

    def __init__(self, config: EngineConfig, start: Callable[[], Executor]) -> None:
        """Listen first, so that a bad address is refused before `start` loads any weights."""
        settings = config.options.kv_transfer
        assert settings is not None
        family, ip = _own_ip(settings)
        secret = secret_for(ip)
        if unused := settings.without_effect:
            log.info("KV transfer needs none of these settings: %s.", ", ".join(unused))
        with ExitStack() as opened:
            listener = address = self._sender = None
            if settings.sends:
                listener = opened.enter_context(_listen(family, Address(ip, _own_port(config))))
                address = Address(ip, listener.getsockname()[1])
            self._inner = start()
            opened.callback(self._inner.close)
            slots: Slots = cast(Any, self._inner).portable
            self._identity = Identity(config, slots.format()[1])
            self._receiver = Receiver(ip, secret, settings, slots, self._identity)
            opened.callback(self._receiver.close)
            if listener:
                self._sender = Sender(listener, secret, settings, slots, self._identity)
                opened.callback(self._sender.close)
                log.info("Decode engines fetch prompts from %s.", address)
            transfer = TransferCapacity(address=address, recomputes=settings.recomputes)
            self.capacity = structs.replace(self._inner.capacity, transfer=transfer)
            self.close = opened.pop_all().close

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    def start_fetch(self, fetch: Fetch) -> Future[Fetched]:
        return self._receiver.start(fetch)

    def on_loan(self, callback: Callable[[Loan | Returned], object]) -> None:
        if self._sender:
            self._sender.start(callback)

    def on_failure(self, callback: Callable[[Exception], object]) -> None:
        if isinstance(self._inner, Fallible):
            self._inner.on_failure(callback)

    def prepare_update(self, arrays: Mapping[str, Any] | Path) -> Callable[[], None]:
        apply = self._inner.prepare_update(arrays)
        try:
            digests = digests_of(arrays)
        except ConfigError as error:
            raise RequestError(f"No weight was updated. {error}") from None

        def record_and_apply() -> None:
            self._identity.record(digests)
            apply()

        return record_and_apply


def _own_ip(settings: KVTransferConfig) -> tuple[socket.AddressFamily, str]:
    variable, name = environment.SIDE_CHANNEL_HOST.read()
    try:
        family, ip = resolve_address(name or "127.0.0.1", 0, variable)
        socket.create_server((ip, 0), family=family).close()
    except (OSError, UnicodeError) as error:
        raise ConfigError(
            f"{variable} is {name[:100]!r}, which is no address of this host ({error}). Give the "
            "one at which other engines reach it."
        ) from None
    is_local = all(peers.network.is_loopback for peers in settings.allowed_peers)
    if settings.receives and ipaddress.ip_address(ip).is_loopback and not is_local:
        raise transfer_error(
            "allowed_peers names other hosts, but this engine is on loopback. Set "
            f"{' or '.join(environment.SIDE_CHANNEL_HOST.names)} to its address on their network"
        )
    return family, ip


def _own_port(config: EngineConfig) -> int:
    """Return this replica's port. As in vLLM, its number is added. With 0, any port will do."""
    variable, text = environment.SIDE_CHANNEL_PORT.read()
    last_replica = max(config.replica, config.options.data_parallel_size - 1)
    text, highest = text or str(DEFAULT_PORT), MAX_PORT - last_replica
    if not (text.isascii() and text.isdigit() and len(text) < 6 and int(text) <= highest):
        raise ConfigError(f"{variable} is {text[:100]!r}. Set it to a port from 0 to {highest}.")
    return int(text) and int(text) + config.replica


def _listen(family: socket.AddressFamily, address: Address) -> socket.socket:
    try:
        return socket.create_server(address, family=family)
    except OSError as error:
        cause = os.strerror(error.errno or 0)
        raise ConfigError(
            f"KV transfer cannot listen at {address}: {cause}. Give each engine of a host "
            f"its own {' or '.join(environment.SIDE_CHANNEL_PORT.names)}."
        ) from None
