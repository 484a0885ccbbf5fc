"""The requests of each case. They are the peer's, down to the seeds."""

from typing import NamedTuple

import numpy as np

ADAPTERS, RANK = 8, 16
SETTINGS = {"enable_prefix_caching": False, "max_model_len": 16384}  # of every engine


class Workload(NamedTuple):
    inputs: list[int]  # tokens in each prompt
    outputs: list[int]  # tokens in each answer
    temperature: float = 0.0
    top_p: float = 1.0
    adapters: int = 0  # the requests take turns among this many

    def answering(self, tokens: int) -> "Workload":
        return self._replace(outputs=[tokens] * len(self.inputs))


def _mixed() -> Workload:
    rng = np.random.default_rng(0)
    return Workload(rng.integers(100, 1025, 256).tolist(), rng.integers(100, 1025, 256).tolist())


WORKLOADS = {
    "startup": Workload([128], [1]),
    "latency": Workload([128], [256]),
    "batch32": Workload([1024] * 32, [256] * 32),
    "prefill": Workload([8192], [1]),
    "throughput": _mixed(),
    "sampled": _mixed()._replace(temperature=0.8, top_p=0.95),
}
# `lora` is `latency` with one adapter and `throughput` with all, in an engine of its own.
# `restart` is `startup` again, in another process.
CASES = [*WORKLOADS, "lora", "restart"]
