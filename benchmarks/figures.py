"""A basic case's figures, from any way to tell how long a workload takes: a clock, or the floor."""

from collections.abc import Callable

from benchmarks.workloads import ADAPTERS, WORKLOADS, Workload


def figures(case: str, seconds: Callable[[Workload], float], shrink: int = 1) -> dict[str, float]:
    if case == "lora":
        alone = figures("latency", lambda work: seconds(work._replace(adapters=1)), shrink)
        many = figures("throughput", lambda work: seconds(work._replace(adapters=ADAPTERS)), shrink)
        return alone | many
    work = WORKLOADS[case].shrunk(shrink)
    full = seconds(work)
    if case == "prefill":
        return {"ms": 1e3 * full}
    if case in ("throughput", "sampled"):
        return {"output_tokens_per_s": sum(work.outputs) / full}
    first = seconds(work.answering(1))
    step_ms = 1e3 * (full - first) / (work.outputs[0] - 1)
    if case == "latency":
        return {"ms_per_token": step_ms, "first_token_ms": 1e3 * first}
    total = sum(work.inputs) + sum(work.outputs)
    return {"decode_ms_per_step": step_ms, "total_tokens_per_s": total / full}
