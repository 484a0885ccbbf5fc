"""Calls that may outlast their use, on threads that nobody has to wait for."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait


def in_background[T](function: Callable[[], T]) -> Future[T]:
    """Unlike a pool's thread, this one does not hold up the end of the process."""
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
    """Stop waiting after `seconds`. A socket's own time-out does not cover a stalled DNS query."""
    result = in_background(function)
    if not wait([result], seconds).done:
        raise TimeoutError(f"no answer in {seconds:.0f} s")
    return result.result()
