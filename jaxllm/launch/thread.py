"""An engine on a thread of this process."""

import atexit
import faulthandler
import os
import sys
import threading
from contextlib import suppress
from queue import SimpleQueue

from jaxllm.engine.loop import Emit, run_engine
from jaxllm.engine.messages import Command, Stop
from jaxllm.launch.labels import labelled
from jaxllm.types.step import Executor

_STDERR = 2


def leave_stack_on_crash() -> None:
    """Enable faulthandler, or a native crash would end the process without a word."""
    if not faulthandler.is_enabled():
        with suppress(OSError, ValueError):  # standard error is closed
            faulthandler.enable(os.dup(_lasting_stderr()))


def _lasting_stderr() -> int:
    """Return a descriptor for crash reports. A notebook's descriptor 2 dies with its process."""
    try:
        return sys.stderr.fileno()
    except (AttributeError, OSError, ValueError):  # it is no file
        return _STDERR


class EngineThread:
    """Runs an engine on a thread. Only that holds the executor, whose memory goes when it ends."""

    phase = None

    def __init__(self, executor: Executor, emit: Emit, *, prefix_caching: bool, label: str) -> None:
        self._commands: SimpleQueue[Command] = SimpleQueue()
        self._thread = threading.Thread(
            target=labelled(label)(run_engine),
            args=(executor, self._commands, emit),
            kwargs={"prefix_caching": prefix_caching},
            name="jaxllm-engine",
            daemon=True,
        )
        self._thread.start()
        # Registered after JAX's own exit handler, so the loop stops before JAX is torn down.
        atexit.register(self.close)

    def send(self, command: Command) -> None:
        self._commands.put(command)

    def log_stacks(self) -> None:
        faulthandler.dump_traceback(_STDERR)

    def close(self) -> None:
        self.send(Stop())
        if threading.current_thread() is not self._thread:  # the garbage collector runs anywhere
            self._thread.join()
        atexit.unregister(self.close)
