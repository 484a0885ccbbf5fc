"""The main program of an engine's child process."""

import ctypes
import faulthandler
import gc
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from queue import SimpleQueue

from msgspec import Struct, msgpack

from jaxllm.engine.loop import explain, run_engine
from jaxllm.engine.messages import Command, UseVocabulary
from jaxllm.launch.labels import label_process
from jaxllm.progress import log, phase_watchers, show_log
from jaxllm.types.errors import ConfigError
from jaxllm.types.step import Capacity, Executor

STACKS_SIGNAL = signal.SIGUSR1
_PR_SET_PDEATHSIG = 1


@dataclass(frozen=True, kw_only=True)
class Start:
    """The parent's first message, and the only one that is pickled. Commands follow."""

    create_executor: Callable[[], Executor]
    prefix_caching: bool
    log_level: int
    label: str


class Phase(Struct, tag=True, array_like=True):
    """The start or end of a phase of slow work. It tells the parent where a crash happened."""

    name: str
    ended: bool


class Started(Struct, tag=True, array_like=True):
    """The outcome of the engine's start. Events follow, unless it has an error."""

    error: str | None = None
    is_config_error: bool = False
    capacity: Capacity | None = None


def main() -> None:
    faulthandler.enable()
    faulthandler.register(STACKS_SIGNAL)
    # The parent decides what these mean. systemd signals every process, and a drain needs this one.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    if sys.platform == "linux":
        # Works even while native code holds the GIL. Elsewhere, `_listen` sees the parent go.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    parent = Connection(int(sys.argv[1]))
    os.set_inheritable(parent.fileno(), False)  # a compiler that outlived us would hide our death

    sending = threading.Lock()  # any thread may begin a phase

    def send(message: Struct) -> None:
        with sending:
            parent.send_bytes(msgpack.encode(message))

    phase_watchers.append(lambda name, ended: send(Phase(name, ended)))
    commands: SimpleQueue[Command] = SimpleQueue()
    try:
        start: Start = parent.recv()
        log.setLevel(start.log_level)
        show_log()
        label_process(start.label)
        threading.Thread(target=_listen, args=(parent, commands), daemon=True).start()
        executor = start.create_executor()
    except Exception as error:
        send(Started(explain(error), isinstance(error, ConfigError)))
        sys.exit(1)
    gc.freeze()  # a full collection would otherwise stall a step to walk all that JAX has built
    send(Started(capacity=executor.capacity))
    run_engine(executor, commands, send, prefix_caching=start.prefix_caching, profiler=_profile)


def _profile(folder: str | None) -> None:
    from jaxllm.runtime.profiler import profile  # the parent imports this module, and never JAX

    profile(folder)


def _listen(parent: Connection, commands: SimpleQueue[Command]) -> None:
    """Queue the parent's commands, and end the process when the parent hangs up."""
    decoder = msgpack.Decoder(Command)
    try:
        while True:
            command = decoder.decode(parent.recv_bytes())
            if isinstance(command, UseVocabulary):
                command.vocabulary.prepare()  # while the model still loads
            commands.put(command)
    except (EOFError, OSError):
        os._exit(0)
    except Exception:
        traceback.print_exc()
        os._exit(1)
