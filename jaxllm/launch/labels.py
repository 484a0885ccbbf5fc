"""Says which replica a line of the log or an error is about."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from jaxllm.progress import log
from jaxllm.types.errors import ConfigError, EngineError


def label_of(replica: int, count: int) -> str:
    """Return the prefix of a replica's messages, which is empty if it is the only one."""
    return f"Replica {replica}: " if count > 1 else ""


def label_process(label: str) -> None:
    """Prefix every later log line of this process with `label`."""
    log.addFilter(partial(_prefix, label))


class _ThreadLabel(threading.local):
    text = ""

    def filter(self, record: logging.LogRecord) -> bool:
        return _prefix(self.text, record)


_of_thread = _ThreadLabel()


@contextmanager
def labelled(label: str) -> Iterator[None]:
    """Prefix this thread's log lines in the block, and an error that ends it, with `label`."""
    if label:
        log.addFilter(_of_thread)  # which does nothing the second time
    _of_thread.text = label
    try:
        yield
    except (ConfigError, EngineError) as error:
        error.args = (f"{label}{error}",)
        raise
    finally:
        _of_thread.text = ""


def _prefix(label: str, record: logging.LogRecord) -> bool:
    if label:
        record.msg = f"{label}{record.msg}"
    return True
