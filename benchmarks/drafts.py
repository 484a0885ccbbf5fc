"""The basic cases with a draft head, whose tokens are accepted at fixed rates, right or wrong."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

from benchmarks.engines import OfflineEngine
from benchmarks.figures import figures
from benchmarks.real_work import Figures
from benchmarks.workloads import Workload

DRAFT_TOKENS, ACCEPTANCE_LENGTH = 3, 2.8


class Case(NamedTuple):
    plain: str  # the basic case whose requests it sends
    # The chance that each draft token is accepted, in the place of the engine's own 1, 0.8 and 0.
    # vLLM cannot change them while it runs, so it skips such a case.
    rates: tuple[float, ...] | None = None


CASES = {
    "draft1": Case("latency"),
    "draft32": Case("batch32"),
    "draft256": Case("throughput"),
    "falling": Case("latency", (0.767, 0.585, 0.448)),  # the same mean, spread as a real head's is
    "wrong": Case("latency", (0, 0, 0)),
}


def settings(head: Path | None) -> dict[str, Any]:
    """Returns either engine's arguments for this EAGLE-3 head, or for the model's MTP layer."""
    method = {"method": "eagle3", "model": str(head)} if head else {"method": "mtp"}
    synthetic = {
        "num_speculative_tokens": DRAFT_TOKENS,
        "rejection_sample_method": "synthetic",
        "synthetic_acceptance_length": ACCEPTANCE_LENGTH,
    }
    return {"speculative_config": method | synthetic, "disable_log_stats": False}


@contextmanager
def _accepting(rates: tuple[float, ...] | None) -> Iterator[None]:
    """Changes the rates of a running jaxllm. They are inputs of its programs, drawn on the host."""
    if rates is None:
        yield
        return
    name = "jaxllm.runtime.drafting.drafter.Drafter._rates"
    with patch(name, property(lambda _: rates), create=True):
        yield


def forget_acceptance(run: Callable[[Workload], float]) -> None:
    """Makes jaxllm choose its drafts as after a start, whatever case it ran before."""
    with patch("jaxllm.engine.draft_length.FADING", 0.0):
        run(Workload([1], [16]))


def measure(
    name: str,
    engine: OfflineEngine,
    run: Callable[[Workload], float],
    timed: Callable[[Callable[[Workload], float], Workload], float],
    shrink: int,
) -> Figures:
    """Gives the plain case's figures, and the acceptance that the engine counted in its runs."""
    case, decoded = CASES[name], 0
    if engine.package == "jaxllm":
        forget_acceptance(run)
    elif case.rates:
        return

    def counted(work: Workload) -> float:
        nonlocal decoded
        decoded += sum(work.outputs) - len(work.outputs)
        return run(work)

    before = engine.draft_counts()
    with _accepting(case.rates):
        found = figures(case.plain, lambda work: timed(counted, work), shrink)
    yield from found.items()
    drafts, drafted, accepted = (b - a for a, b in zip(before, engine.draft_counts(), strict=True))
    yield "acceptance_length", 1 + accepted / max(1, drafts)
    yield "drafted_per_step", drafted / (decoded - accepted)
