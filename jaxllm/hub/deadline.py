"""Runs blocking calls on daemon threads, so that a caller can stop waiting for them."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait


def in_background[T](function: Callable[[], T]) -> Future[T]:
    """Run a function on a thread that, unlike a pool's, does not delay the process's exit."""
    result: Future[T] = Future()
    result.set_running_or_notify_cancel()  # from here on it cannot be cancelled

    def run() -> None:
        try:
            result.set_result(function())
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=run, name="jaxllm-background", daemon=True).start()
    return result


def within[T](seconds: float, function: Callable[[], T]) -> T:
    """Return `function()` or raise TimeoutError. A socket's time-out misses a stalled DNS query."""
    result = in_background(function)
    if not wait([result], seconds).done:
        raise TimeoutError(f"no answer in {seconds:.0f} s")
    return result.result()
