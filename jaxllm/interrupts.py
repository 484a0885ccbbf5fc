"""Holds back Ctrl-C and SIGTERM where they would break the process, and never loses one."""

import os
import select
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from queue import Empty, SimpleQueue
from types import FrameType

_WAKE_SECONDS = 0.5
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_REMINDER = signal.SIGURG  # ignored by default, so a late one harms nothing


def take[T](queue: SimpleQueue[T]) -> T:
    """Wait as `queue.get()` does, but without sleeping through a signal that comes just before."""
    while True:
        with suppress(Empty):
            return queue.get(timeout=_WAKE_SECONDS)


def deferred_interrupt() -> AbstractContextManager[None]:
    """Deliver Ctrl-C only once the block has ended. SIGTERM, which has a deadline, does not wait.

    For large imports: one that is cut short leaves modules behind that can never be imported again.
    """
    return _deferred(signal.SIGINT)


def deferred_signals() -> AbstractContextManager[None]:
    """Deliver Ctrl-C and SIGTERM only after the block, a short step that must not be cut."""
    return _deferred(*_STOP_SIGNALS, _REMINDER)


@contextmanager
def _deferred(*numbers: signal.Signals) -> Iterator[None]:
    if not _is_main_thread():
        yield
        return
    handlers = {n: handler for n in numbers if callable(handler := signal.getsignal(n))}
    held: list[signal.Signals] = []
    try:
        with ExitStack() as stack:
            for number in handlers:
                stack.enter_context(_handling(number, lambda n, _: held.append(signal.Signals(n))))
            yield
    finally:
        for number in held:
            handlers[number](number, None)


@contextmanager
def winding_down(ask_to_stop: Callable[[], object]) -> Iterator[None]:
    """Call `ask_to_stop` on the first Ctrl-C or SIGTERM, and deliver that after the block.

    A second takes effect at once. `ask_to_stop` may run between any two lines of the block.
    """
    held: list[int] = []
    handlers = ExitStack()

    def hold(number: int, frame: FrameType | None) -> None:
        held.append(number)
        handlers.close()
        ask_to_stop()

    try:
        with handlers:
            for number in _STOP_SIGNALS:
                if _is_main_thread() and signal.getsignal(number) not in (signal.SIG_IGN, None):
                    handlers.enter_context(_handling(number, hold))
            yield
    finally:
        for held_number in held:
            signal.raise_signal(held_number)
            raise SystemExit(128 + held_number)  # a container's first process survives SIGTERM


@contextmanager
def ended_by_signals(*, on_sigterm: type[BaseException] | None = None) -> Iterator[None]:
    """Make Ctrl-C and SIGTERM raise in the block, again and again until the exception leaves it.

    Once is not enough: Python drops what a finalizer or a weak reference's callback raises, some
    libraries catch everything, and a wait sleeps through a signal that comes just before it.
    Clean-up on the way out is left alone, unless a second signal arrives.

    Without `on_sigterm`, SIGTERM does what it did before. Blocks may be nested, and a signal whose
    exception has left the inner one is over.
    """
    if not _is_main_thread():
        yield
        return
    stop: BaseException | None = None
    report = sys.unraisablehook
    remind_outer_block = signal.getsignal(_REMINDER)

    def raise_stop(number: int, frame: FrameType | None) -> None:
        nonlocal stop
        stop = on_sigterm() if on_sigterm and number == signal.SIGTERM else KeyboardInterrupt()
        raise stop

    def raise_if_dropped(number: int, frame: FrameType | None) -> None:
        if stop is not None and not _is_being_handled(stop):
            raise stop
        if stop is None and callable(remind_outer_block):
            remind_outer_block(number, frame)

    def report_others(dropped: "sys.UnraisableHookArgs") -> None:
        if stop is None or dropped.exc_value is not stop:
            report(dropped)

    with ExitStack() as stack:
        stack.callback(setattr, sys, "unraisablehook", report)
        sys.unraisablehook = report_others
        stack.enter_context(_handling(_REMINDER, raise_if_dropped))
        stack.enter_context(_reminding())
        if on_sigterm is not None:
            stack.enter_context(_handling(signal.SIGTERM, raise_stop))
        if callable(signal.getsignal(signal.SIGINT)):  # a shell's background job ignores it
            stack.enter_context(_handling(signal.SIGINT, raise_stop))
        yield


@contextmanager
def _handling(number: int, handler: Callable[[int, FrameType | None], object]) -> Iterator[None]:
    before = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, before)


def _is_main_thread() -> bool:
    """Return whether this is the main thread, the only one that runs or may set signal handlers."""
    return threading.current_thread() is threading.main_thread()


def _is_being_handled(wanted: BaseException) -> bool:
    error = sys.exception()
    while error is not None and error is not wanted:
        error = error.__context__
    return error is wanted


@contextmanager
def _reminding() -> Iterator[None]:
    """After the first Ctrl-C or SIGTERM, send `_REMINDER` to this thread at intervals."""
    # The interpreter writes each signal's number here, even while this thread sleeps.
    numbers, wakeup = os.pipe()
    os.set_blocking(wakeup, False)
    thread = threading.Thread(
        target=_remind, args=(numbers, threading.get_ident()), name="jaxllm-signals", daemon=True
    )
    thread.start()
    before = signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
    try:
        yield
    finally:
        signal.set_wakeup_fd(before)
        os.write(wakeup, b"\0")  # closing would not do: a forked child holds the pipe open too
        thread.join()
        os.close(wakeup)
        os.close(numbers)


def _remind(numbers: int, thread_id: int) -> None:
    poll = select.poll()
    poll.register(numbers, select.POLLIN)
    milliseconds = None
    while True:
        if not poll.poll(milliseconds):
            signal.pthread_kill(thread_id, _REMINDER)
        elif (number := os.read(numbers, 1)[0]) == 0:
            return
        elif number in _STOP_SIGNALS:
            milliseconds = _WAKE_SECONDS * 1000
