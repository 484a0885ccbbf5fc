"""Executor factories that a child process can import. They need no JAX."""

import ctypes
import os
import resource
import sys
import threading
import time

from jaxllm.config.options import EngineOptions
from jaxllm.frontend import Frontend
from jaxllm.launch import Client
from jaxllm.models.resolve import resolve
from jaxllm.progress import log, phase
from jaxllm.types.errors import ConfigError, EngineError
from tests.engine.simulator import POISON, SimulatedExecutor

MAX_LENGTH = 100_000
# A prompt that starts with one of these makes its step go wrong.
RAISE, CRASH, EXIT, HANG = range(POISON + 1, POISON + 5)


def options(folder, **overrides):
    return EngineOptions(model=str(folder), load_format="dummy", **overrides)


def start(where, folder, overrides=None, **arguments):
    chosen = options(folder, **overrides or {})
    if where == "in_thread":
        return Client.in_thread(Frontend(resolve(chosen)), **arguments)
    return Client.in_child_process(chosen, **arguments)


def crash():
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    ctypes.string_at(0)


def hang():
    """Never return, and never let another thread of this process run."""
    print("hanging", os.getpid(), file=sys.stderr, flush=True)
    ctypes.PyDLL(None).sleep(600)


class FaultyExecutor(SimulatedExecutor):
    def dispatch(self, plan):
        time.sleep(0.001)  # leaves the GIL to the clients, as a device does
        first_tokens = {admission.request.prompt_token_ids[0] for admission in plan.admissions}
        if RAISE in first_tokens:
            raise EngineError("Out of memory: lower --max-num-batched-tokens.")
        if CRASH in first_tokens:
            crash()
        if EXIT in first_tokens:
            os._exit(3)
        if HANG in first_tokens:
            hang()
        return super().dispatch(plan)


def working(config, *, warm_up):
    return FaultyExecutor(num_pages=MAX_LENGTH // 16, page_size=16)


def noisy(config, *, warm_up):
    os.write(1, b"noise from a native library\n")
    return working(config, warm_up=warm_up)


def refusing(config, *, warm_up):
    raise ConfigError(f"No room for {config.max_model_len} tokens with warm_up={warm_up}.")


def buggy(config, *, warm_up):
    raise KeyError("lost")


def crashing(config, *, warm_up):
    crash()


def crashing_in_a_phase(config, *, warm_up):
    with phase("Outer"):
        with phase("Inner"):
            pass
        crash()


def crashing_after_a_phase(config, *, warm_up):
    with phase("Loading"):
        pass
    crash()


def hanging(config, *, warm_up):
    hang()


def second_refusing(config, *, warm_up):
    """Never start replica 0. It needs Ray's options, under which a child knows its replica."""
    return (refusing if config.replica else hanging)(config, warm_up=warm_up)


def first_dying_once_ready(config, *, warm_up):
    if config.replica:
        hang()
    threading.Timer(1, os._exit, [3]).start()
    return working(config, warm_up=warm_up)


def introducing(config, *, warm_up):
    visible, options = os.environ.get("CUDA_VISIBLE_DEVICES"), config.options
    log.warning("I am %d of %d on %s", config.replica, options.data_parallel_size, visible)
    return working(config, warm_up=warm_up)
