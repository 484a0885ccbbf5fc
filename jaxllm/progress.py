"""The log and the progress bars. Both go to standard error, so that a start is never silent."""

import logging
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any, Self

from tqdm import tqdm

from jaxllm import environment

log = logging.getLogger("jaxllm")

# tqdm would otherwise leave a thread behind after the last bar.
tqdm.monitor_interval = 0

HEARTBEAT_SECONDS = 10.0  # between lines of the log, where there is no bar
TICK_SECONDS = 1.0  # between redraws of a bar's clock

# Each is told a phase's name and whether it has ended, so that a crash can be placed.
phase_watchers: list[Callable[[str, bool], object]] = []


class _BarSafeHandler(logging.Handler):
    """Writes above any bar, to whatever standard error is at the time."""

    def emit(self, record: logging.LogRecord) -> None:
        try:
            tqdm.write(self.format(record), file=sys.stderr)
        except (OSError, ValueError):
            self.handleError(record)


def show_log() -> None:
    """Print the log at the environment's level, unless the application has set it up itself."""
    if not log.hasHandlers():
        handler = _BarSafeHandler()
        handler.setFormatter(logging.Formatter("%(levelname)s %(asctime)s %(message)s", "%H:%M:%S"))
        log.addHandler(handler)
        log.propagate = False
    if log.level == logging.NOTSET:
        log.setLevel(environment.logging_level())


@contextmanager
def muted(logger_name: str, is_noise: Callable[[str], bool]) -> Iterator[None]:
    """Drop the messages that `is_noise` picks from another library's log, during the block."""

    def wanted(record: logging.LogRecord) -> bool:
        return not is_noise(record.getMessage())

    logger = logging.getLogger(logger_name)
    logger.addFilter(wanted)
    try:
        yield
    finally:
        logger.removeFilter(wanted)


class _HiddenBar:
    """Takes a bar's calls. Even a disabled tqdm would delay a first token."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        pass

    def update(self, count: int = 1) -> None:
        pass


def bar(description: str, total: int, *, disable: bool = False, **options: Any) -> Any:
    """Return a progress bar that suits the terminal or the notebook."""
    auto = _auto_tqdm()  # even for a hidden bar, or transformers would import it, with its warning
    if disable:
        return _HiddenBar()
    return auto(desc=description, total=total, dynamic_ncols=True, **options)


@cache
def _auto_tqdm() -> Any:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # without ipywidgets, a notebook gets a text bar
        from tqdm.auto import tqdm as auto
    return auto


@contextmanager
def interruptible() -> Iterator[None]:
    """Release tqdm's locks if Ctrl-C ends the block, or the engine's next log line would hang."""
    try:
        yield
    except KeyboardInterrupt:
        for lock in getattr(tqdm.get_lock(), "locks", ()):
            with suppress(RuntimeError, AssertionError):  # this thread no longer holds it
                while True:
                    lock.release()
        raise


@contextmanager
def phase(name: str, total: int = 0, unit: str = "it") -> Iterator[Callable[[int], object]]:
    """Announce a phase of the start. Yields a function that advances it toward `total`."""
    log.info("%s ...", name)
    start = time.monotonic()
    watched = sys.stderr.isatty() or "ipykernel" in sys.modules
    shown = total > 0 and watched and log.isEnabledFor(logging.INFO)

    done: list[int] = []  # any thread may add to it

    def advance(count: int = 1) -> None:
        done.append(count)
        progress.update(count)

    def report() -> None:
        count = f", at {_count(sum(done), total, unit)}" if total else ""
        log.info("%s: still at it after %.0f s%s", name, time.monotonic() - start, count)

    with (
        _announced(name),
        interruptible(),
        bar(
            name, total, unit=unit, unit_scale=unit == "B", leave=False, disable=not shown
        ) as progress,
        _every(TICK_SECONDS, progress.refresh) if shown else _every(HEARTBEAT_SECONDS, report),
    ):
        yield advance
    log.info("%s: done in %.1f s", name, time.monotonic() - start)


def _count(done: int, total: int, unit: str) -> str:
    if unit == "B":
        return f"{tqdm.format_sizeof(done, unit)} of {tqdm.format_sizeof(total, unit)}"
    return f"{unit} {done} of {total}"


@contextmanager
def _announced(name: str) -> Iterator[None]:
    for watcher in phase_watchers:
        watcher(name, False)
    try:
        yield
    finally:
        for watcher in phase_watchers:
            watcher(name, True)


@contextmanager
def _every(seconds: float, act: Callable[[], object]) -> Iterator[None]:
    done = threading.Event()

    def repeat() -> None:
        while not done.wait(seconds):
            act()

    thread = threading.Thread(target=repeat, name="jaxllm-progress", daemon=True)
    thread.start()
    try:
        with interruptible():  # or the thread might wait for a lock that this one has kept
            yield
    finally:
        done.set()
        thread.join()
