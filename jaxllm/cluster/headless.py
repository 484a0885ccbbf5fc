"""A host that serves no requests: it lends its devices to the first, and ends when that does."""

import asyncio
import os
import pickle
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from multiprocessing import AuthenticationError
from typing import NoReturn

from jaxllm.cluster import consistency
from jaxllm.cluster.watch import BLAME_SECONDS, STARTING_SECONDS, TICK_SECONDS, timeout_seconds
from jaxllm.cluster.wire import (
    HANDSHAKE_SECONDS,
    SECRET,
    Call,
    Channel,
    End,
    Hello,
    Reply,
    resolve_address,
    secret_for,
)
from jaxllm.cluster.worker import Worker
from jaxllm.config.engine import EngineConfig
from jaxllm.config.options import EngineOptions
from jaxllm.progress import log, phase
from jaxllm.types.errors import ConfigError

JOIN_SECONDS = 1800.0  # hosts start in any order, and some pull an image first
RETRY_SECONDS = 1.0


def serve_headless(config: EngineConfig) -> NoReturn:
    """Join the first host, and make its calls until it ends. This ends the process."""
    options, patience = config.options, timeout_seconds() + BLAME_SECONDS
    facts, deadline = consistency.facts_and_flags(config), time.monotonic() + JOIN_SECONDS
    _, ip = find_first_host(options, deadline)
    secret, where = secret_for(ip), f"{ip}:{options.master_port}"
    with phase(f"Connecting to the first host at {where}"):
        connected = _retrying(
            lambda: socket.create_connection((ip, options.master_port), HANDSHAKE_SECONDS),
            deadline,
            f"The first host does not answer at {where}",
        )
        own_ip, channel = connected.getsockname()[0], Channel(connected, config)
        try:
            channel.authenticate(secret, listens=False)
        except (AuthenticationError, EOFError, OSError):
            raise ConfigError(
                f"The host at {where} has another {SECRET}, or is not jaxllm's first host. Check "
                "that variable, --master-addr and --master-port."
            ) from None
    channel.send(Hello(options.node_rank, socket.gethostname(), own_ip, facts))
    handlers, propagates = log.handlers, log.propagate
    worker = Worker({}, {}, log.getEffectiveLevel())
    log.handlers, log.propagate = [*log.handlers, *handlers], propagates
    # Other threads may be deep in a collective, which nothing but the process's end interrupts.
    try:
        log.error("The first host (%s) %s", where, _answer(worker, channel, patience))
    except (KeyboardInterrupt, SystemExit):
        log.info("Stopping")
        os._exit(0)
    os._exit(1)


def main() -> NoReturn:
    """Be the first host's own worker. Its parent hands it a socket, and its config on stdin."""
    for number in (signal.SIGINT, signal.SIGTERM):  # the parent may still drain its requests
        signal.signal(number, signal.SIG_IGN)
    config, log_level = pickle.load(sys.stdin.buffer)
    channel = Channel(socket.socket(fileno=int(sys.argv[1])), config)
    os.set_inheritable(int(sys.argv[1]), False)  # a compiler that outlived us would hide our death
    _answer(Worker({}, {}, log_level), channel, None)
    os._exit(0)


def find_first_host(options: EngineOptions, deadline: float) -> tuple[socket.AddressFamily, str]:
    """Look up --master-addr. A pod's name may take a while to appear."""
    name = options.master_addr
    complaint = f"--master-addr {name!r} is no known address"
    return _retrying(lambda: resolve_address(name, options.master_port), deadline, complaint)


def _retrying[T](attempt: Callable[[], T], deadline: float, complaint: str) -> T:
    has_complained = False
    while True:
        try:
            return attempt()
        except OSError as error:
            message = f"{complaint}: {error.strerror or error}."
            if time.monotonic() > deadline:
                raise ConfigError(f"{message} Check --master-addr and the firewall.") from None
            if not has_complained:
                log.info("%s Trying again for %g s.", message, JOIN_SECONDS)
            has_complained = True
            time.sleep(RETRY_SECONDS)


def _answer(worker: Worker, channel: Channel, patience: float | None) -> str:
    """Make the calls that arrive. Return what has become of the first host, as a predicate."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="jaxllm-calls", daemon=True).start()

    async def reply(call: Call) -> None:
        answer = worker.report() if call.arguments is None else worker.call(*call.arguments)
        try:
            channel.send(Reply(call.ticket, await answer))
        except Exception:  # or the first host would wait for ever
            log.exception("A reply to the first host could not be sent.")
            channel.close()

    # It asks for a report twice a second, from when all hosts have come.
    allowed, silent_seconds = JOIN_SECONDS + STARTING_SECONDS, 0.0
    while patience is None or silent_seconds < allowed:
        try:
            message = channel.receive(TICK_SECONDS)
        except TimeoutError:  # summed from ticks, so that a pause of ours blames nobody
            silent_seconds += TICK_SECONDS
            continue
        except (EOFError, OSError):
            return "has stopped or died. Its log says which."
        if isinstance(message, End):
            return f"has ended the deployment: {message.reason}"
        assert isinstance(message, Call)
        asyncio.run_coroutine_threadsafe(reply(message), loop)
        allowed, silent_seconds = patience or 0.0, 0.0
    return f"has been silent for {allowed:g} s. It is stopped, or it or the network is down."
