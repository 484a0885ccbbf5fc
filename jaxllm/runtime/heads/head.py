"""The interface of a head's host side, which turns the model's output rows into a step's result."""

from collections.abc import Callable, Mapping
from typing import Protocol

from jaxllm.runtime.step.batching import Placed
from jaxllm.types.step import Admission, Mask, StepPlan, StepResult

type ReadResult = Callable[[], StepResult]  # waits for the devices
type Finish = Callable[[Mapping[int, Mask | None]], ReadResult]  # takes grammar masks by slot


class Head(Protocol):
    """Runs the last stage's head programs after a forward pass. Only a `ReadResult` waits."""

    def admit(self, admission: Admission) -> None:
        """Prepare a slot for a new sequence, before the forward pass of its first step."""

    def dispatch(self, placed: Placed) -> ReadResult:
        """Start the head on the rows of the forward pass that was just dispatched."""

    def begin(self, plan: StepPlan, placed: Placed) -> Finish:
        """Start only the work that needs no grammar mask, and return what starts the rest."""


class NoHead:
    """The head of a host with no device in the last stage: its results are empty."""

    def admit(self, admission: Admission) -> None:
        pass

    def dispatch(self, placed: Placed) -> ReadResult:
        return lambda: StepResult({}, {}, {})

    def begin(self, plan: StepPlan, placed: Placed) -> Finish:
        return lambda masks: self.dispatch(placed)
