"""The head for embeddings and classification: one vector for each prompt that a step ends."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from jaxllm.config.pooling import Pooler
from jaxllm.runtime.compile.buckets import bucket_for
from jaxllm.runtime.heads.head import Finish, ReadResult
from jaxllm.runtime.stage import Stage
from jaxllm.runtime.step import metadata
from jaxllm.runtime.step.batching import Placed
from jaxllm.runtime.step.pooling import POOL
from jaxllm.types.step import Admission, StepPlan, StepResult


@dataclass(slots=True)
class _Prompt:
    span: range  # the positions that are averaged
    adapter_slot: int
    total: np.ndarray | None = None  # of the chunks that have been read


class PoolingHead:
    """Implements `Head` with the `pool` program.

    A decoder's prompt may be cut into chunks. All that follows its mean is linear, so the host adds
    up their parts. `altered` is as for `SamplingHead`.
    """

    def __init__(self, stage: Stage, pooler: Pooler, altered: Mapping[int, bool]) -> None:
        self._run, self._row_buckets = stage.run, stage.programs.row_buckets
        self._pooler, self._altered = pooler, altered
        self._prompts: dict[int, _Prompt] = {}  # by slot

    def admit(self, admission: Admission) -> None:
        request = admission.request
        span = self._pooler.span(len(request.prompt_token_ids), request.num_unpooled_tokens)
        self._prompts[admission.slot] = _Prompt(span, admission.adapter_slot)

    def dispatch(self, placed: Placed) -> ReadResult:
        runs, owners = [], []
        for chunk, end in zip(placed.chunks, placed.ends, strict=True):
            prompt, stop = self._prompts[chunk.slot], chunk.start + len(chunk.token_ids)
            first = max(prompt.span.start, chunk.start)
            if (count := min(prompt.span.stop, stop) - first) > 0:
                runs.append((end - stop + first, count, 1 / len(prompt.span), prompt.adapter_slot))
                owners.append(prompt)
        ended = {chunk.slot: self._prompts[chunk.slot] for chunk, _ in placed.sampled}
        parts = None
        if runs:
            rows = metadata.padding(POOL, bucket_for(len(runs), self._row_buckets))
            rows[: len(runs)] = runs
            is_altered = any(self._altered.get(prompt.adapter_slot) for prompt in owners)
            parts = self._run(f"pool{'_lora' * is_altered}_{len(rows)}", metadata.pack(rows))

        def read() -> StepResult:
            for prompt, part in zip(owners, np.asarray(parts) if runs else (), strict=False):
                prompt.total = part if prompt.total is None else prompt.total + part
            totals = np.array([prompt.total for prompt in ended.values()], np.float32)
            return StepResult({}, {}, {}, pooled=dict(zip(ended, _packed(totals), strict=True)))

        return read

    def begin(self, plan: StepPlan, placed: Placed) -> Finish:
        return lambda masks: self.dispatch(placed)


def _packed(vectors: np.ndarray) -> list[bytes | None]:
    """Return each of float32 [prompts, size] as bytes, or None if it is not finite."""
    are_finite = np.isfinite(vectors).all(axis=1).tolist() if len(vectors) else []
    return [row.tobytes() if ok else None for row, ok in zip(vectors, are_finite, strict=True)]
