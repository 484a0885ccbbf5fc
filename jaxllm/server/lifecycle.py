"""A server's life: take the port, load the model, serve, and stop.

The main thread only loads and waits, so a signal ends any phase by raising there. The protocols
run on an event loop in another thread, and answer health checks from the start.
"""

import asyncio
import gc
import resource
import sys
import threading
from collections.abc import Callable, Coroutine, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from queue import SimpleQueue
from typing import Any, NoReturn

from jaxllm.config.options import EngineOptions
from jaxllm.interrupts import take
from jaxllm.launch import Client
from jaxllm.progress import log
from jaxllm.server import chats, lora_modules
from jaxllm.server.grpc.server import GrpcServer
from jaxllm.server.http import HttpServer
from jaxllm.server.options import ServerOptions, clients_may_update_adapters
from jaxllm.server.service import Service
from jaxllm.types.errors import EngineError

OPEN_FILES = 65536
FLUSH_SECONDS = 2.0  # after the drain, for what has been written to reach the clients
# After each write to a stream, the event loop waits this long for the GIL if another thread is
# preparing a large request. Python's default is 5 ms.
SWITCH_SECONDS = 0.0005

type _Run = Callable[[Coroutine[Any, Any, Any]], Any]


@dataclass(frozen=True)
class Server:
    """One service and the HTTP and gRPC servers that offer it."""

    service: Service
    http: HttpServer
    grpc: GrpcServer | None
    run: _Run

    def start(self, client: Client, *, allow_adapter_updates: bool) -> None:
        self.run(self.service.start(client, allow_adapter_updates=allow_adapter_updates))
        protocols = "HTTP and gRPC" if self.grpc else "HTTP"
        log.info("Ready: serving %s over %s", self.service.model_names[0], protocols)


def serve(engine_options: EngineOptions, options: ServerOptions) -> NoReturn:
    """Serve until a signal raises in this thread, or the engine dies, which raises EngineError."""
    with started(engine_options, options) as server:
        failures: SimpleQueue[EngineError] = SimpleQueue()
        server.service.client.on_failure(failures.put)
        raise take(failures)


@contextmanager
def started(engine_options: EngineOptions, options: ServerOptions) -> Iterator[Server]:
    """Yield a server that is ready, and stop it and its engine on the way out."""
    _allow_many_connections()
    # The engine is closed last, so that open requests can finish.
    with ExitStack() as engine, listening(options) as server:
        try:
            lora_modules.check(options.lora_modules, engine_options, options.served_model_name)
            check = partial(chats.check_options, options)
            client = engine.enter_context(Client.in_child_process(engine_options, check=check))
            lora_modules.load(options.lora_modules, client)
            gc.freeze()  # or each full collection would stall all streams to walk the libraries
            sys.setswitchinterval(SWITCH_SECONDS)
            server.start(client, allow_adapter_updates=clients_may_update_adapters())
            yield server
        except (KeyboardInterrupt, SystemExit):
            log.info("Stopping")
            raise


@contextmanager
def listening(options: ServerOptions) -> Iterator[Server]:
    """Hold the ports, and drain on the way out. A second signal cuts the drain short."""
    with closing(Service(options)) as service, _event_loop_thread() as run, ExitStack() as stack:
        http = run(HttpServer.listen(options, service))
        stack.callback(lambda: run(http.stop(FLUSH_SECONDS)))
        grpc = run(GrpcServer.listen(options, service)) if options.grpc else None
        if grpc is not None:
            stack.callback(lambda: run(grpc.stop(FLUSH_SECONDS)))
        try:
            yield Server(service, http, grpc, run)
        finally:
            try:
                run(service.drain(options.shutdown_timeout))
            finally:
                run(service.drain(0))


def _allow_many_connections() -> None:
    """Raise the limit on open files: at 1,024, a long queue would shut out health checks."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, OPEN_FILES)
    if 0 <= soft < wanted:
        with suppress(ValueError, OSError):  # macOS has a lower limit than it reports
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


@contextmanager
def _event_loop_thread() -> Iterator[_Run]:
    """Yield a function that runs a coroutine on the loop's thread, and waits for its result."""
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, name="jaxllm-server", daemon=True)
    thread.start()
    try:
        yield lambda coroutine: asyncio.run_coroutine_threadsafe(coroutine, loop).result()
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
