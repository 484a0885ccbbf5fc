"""Bounds the work on one request's schemas, and what it takes from other requests."""

import threading

from jaxllm.types.errors import RequestError

MAX_STEPS = 500_000
STEPS_WITHOUT_TURN = 20_000  # about 1,600 properties

# Each busy thread lengthens every other's wait for the GIL, so long work takes turns.
_turn = threading.Lock()


class Fuel:
    """Counts the steps spent. After half, conditions and exclusions count as unenforceable."""

    def __init__(self) -> None:
        self._steps = 0
        self._has_turn = False

    @property
    def is_low(self) -> bool:
        return self._steps > MAX_STEPS // 2

    def spend(self, steps: int) -> None:
        self._steps += steps
        if self._steps > MAX_STEPS:
            raise RequestError("there are too many properties and alternatives. Send fewer.")
        if self._steps > STEPS_WITHOUT_TURN and not self._has_turn:
            self._has_turn = _turn.acquire()

    def release(self) -> None:
        """Let other threads take their turn. It must follow any spending."""
        if self._has_turn:
            self._has_turn = False
            _turn.release()
