"""Makes garbage collections rare while they would hold up the devices or a start.

Python collects whenever 700 more containers exist than before, as after any large step. Whatever is
alive then counts toward a full pass, which holds the GIL while it walks all that JAX has built.
"""

import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager

THRESHOLD = 20_000

_lock = threading.Lock()
_users, _original = 0, 0


@contextmanager
def collecting_rarely() -> Iterator[None]:
    """Blocks may overlap. The last to end puts back the threshold, unless another has been set."""
    global _users, _original
    with _lock:
        if not _users and 0 < (_original := gc.get_threshold()[0]) < THRESHOLD:
            gc.set_threshold(THRESHOLD)
        _users += 1
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if not _users and gc.get_threshold()[0] == THRESHOLD:
                gc.set_threshold(_original)
