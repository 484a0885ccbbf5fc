"""Makes garbage collections rare while they would hold up the devices or a start.

Python collects whenever 700 more containers exist than before, as after any large step. Whatever is
alive then counts toward a full pass, which holds the GIL while it walks all that JAX has built.
"""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

THRESHOLD = 20_000


@contextmanager
def collecting_rarely() -> Iterator[None]:
    """Raise the collector's threshold for the block. Restore it, unless it was set meanwhile."""
    original = gc.get_threshold()[0]
    if raises := 0 < original < THRESHOLD:
        gc.set_threshold(THRESHOLD)
    try:
        yield
    finally:
        if raises and gc.get_threshold()[0] == THRESHOLD:
            gc.set_threshold(original)
