"""The requests of the basic cases, which run with prefix caching off."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

ADAPTERS, RANK = 8, 16
SETTINGS = {"enable_prefix_caching": False, "max_model_len": 16384}
LORA_SETTINGS = {"enable_lora": True, "max_loras": ADAPTERS, "max_lora_rank": RANK}
CONFIG_ONLY = {"load_format": "dummy", "skip_tokenizer_init": True}


def shrunk(tokens: int, factor: int) -> int:
    """Returns a length for a smoke test. An answer of several tokens keeps a decode step."""
    return max(min(tokens, 2), tokens // factor)


class Workload(NamedTuple):
    inputs: list[int]  # tokens in each prompt
    outputs: list[int]  # tokens in each answer
    temperature: float = 0.0
    top_p: float = 1.0
    adapters: int = 0  # the requests take turns among this many

    def answering(self, tokens: int) -> "Workload":
        return self._replace(outputs=[tokens] * len(self.inputs))

    def shrunk(self, factor: int) -> "Workload":
        def each(lengths: Sequence[int]) -> list[int]:
            return [shrunk(length, factor) for length in lengths]

        return self._replace(inputs=each(self.inputs), outputs=each(self.outputs))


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
