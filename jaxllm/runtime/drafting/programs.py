"""The list of a draft head's programs."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import jax
import numpy as np
from msgspec.structs import replace

from jaxllm.layers.groups import one_group
from jaxllm.models.draft_heads.modules import DraftHead, Tables
from jaxllm.parallel.sharding import Layout
from jaxllm.quantization.packed import abstract_packed
from jaxllm.runtime.compile.buckets import bucket_for
from jaxllm.runtime.compile.programs import Program, Programs
from jaxllm.runtime.drafting import functions
from jaxllm.runtime.step import metadata
from jaxllm.runtime.step.functions import State
from jaxllm.runtime.step.schedules import Schedules
from pallas_kernels.packed import MAX_TOKENS, Packed

LENDING = ("draft", "accept")  # the programs whose last input is `functions.Lent`
_INDEX = np.zeros((), np.int32)


class HeadPrograms(Programs):
    """They have the target's buckets. Only those of the part "body" read weights and the cache."""

    def __init__(
        self, head: DraftHead, layout: Layout, target: Programs, max_model_len: int
    ) -> None:
        self.layout, self._target = layout, target
        self.capacity = capacity = replace(target.capacity, tail_pages=0)
        self.weights, self._model_tree = jax.tree.flatten(head)
        self._weights_of = {"body": list(range(len(self.weights))), "head": []}
        self._unused, self.packed_in_tail = (), {}
        copies = abstract_packed(head, layout) if capacity.packed_weights else {}
        # A copy counts as differing by device, which the features that `join` makes must not.
        self.packed = {i: copy for i, copy in copies.items() if any(self.weights[i].sharding.spec)}
        self.groups = one_group(layout.model)
        self.state = functions.abstract_state(layout, capacity, max_model_len)
        self.token_buckets, self.row_buckets = target.token_buckets, target.row_buckets
        self.place_record = functions.place_record(len(capacity.windows))
        most = bucket_for(capacity.max_num_seqs, self.row_buckets)
        self._sequence_buckets = [rows for rows in self.row_buckets if rows <= most]
        sizes = sorted({*self.token_buckets, *self._sequence_buckets})
        self.schedules = Schedules(layout, capacity, max_model_len, sizes) if layout.gpu else None
        self._table_indices = _table_indices(target)

        self._all = {"set_pages": Program(functions.set_pages, target["set_pages"].idle_inputs)}
        for rows in self._sequence_buckets:
            self._add_for_sequences(rows)
        for rows in self.row_buckets:
            self._add_for_rows(rows)
        for tokens in self.token_buckets:
            self._add_for_tokens(tokens)

    def weights_for(self, name: str, weights: list[Any], packed: Mapping[int, Packed]) -> list[Any]:
        copies = packed if self[name].packed else {}
        return [copies.get(index, weights[index]) for index in self._weights_of[self[name].part]]

    def lent(self, weights: list[Any], packed: Mapping[int, Any], state: State) -> functions.Lent:
        """Return what the head reads of the target's weights, packed copies and state."""
        assert state.taps is not None
        embedding, head = self._table_indices
        tables = Tables(weights[embedding], packed.get(head, weights[head]))
        return functions.Lent(tables, state.taps, state.last_tokens)

    @property
    def first_needed(self) -> list[str]:
        rows, tokens = self.row_buckets[0], self.token_buckets[0]
        return [f"locate_{rows}", f"draft_{rows}", f"accept_{tokens}"]

    @property
    def extremes(self) -> list[str]:
        """The smallest and the largest programs that read weights."""
        names = [f"draft_{self._sequence_buckets[at]}" for at in (0, -1)]
        return list(dict.fromkeys([*names, f"accept_{self.token_buckets[-1]}"]))

    @property
    def facts(self) -> list[object]:
        return [*super().facts, self._abstract_lent(small=True), self._target.token_record]

    def _abstract_lent(self, *, small: bool) -> functions.Lent:
        target = self._target
        return self.lent(target.weights, target.packed if small else {}, target.state)

    def _add_for_sequences(self, rows: int) -> None:
        record, size = self.place_record, self.capacity.page_size
        sequences = metadata.pack(metadata.padding(functions.SEQUENCE, rows))
        _, tokens, words = self.state.drafts.places.shape
        places = np.zeros((rows, 2 * tokens - 1, words), np.int32)
        self._all[f"locate_{rows}"] = Program(functions.locate, (sequences, places))
        samples = metadata.pack(metadata.padding(metadata.SAMPLE, rows))
        draft = partial(functions.draft, record=record, page_size=size, schedules=self.schedules)
        idle = self.schedules.idle(rows) if self.schedules else None
        lent = self._abstract_lent(small=(small := rows <= MAX_TOKENS))
        self._all[f"draft_{rows}"] = Program(draft, (samples, _INDEX, idle, lent), "body", small)

    def _add_for_rows(self, rows: int) -> None:
        samples = metadata.pack(metadata.padding(metadata.SAMPLE, rows))
        self._all[f"place_samples_{rows}"] = Program(
            partial(functions.place_samples, record=self.place_record),
            (samples, np.zeros(rows, np.int32)),
            read_by_host=False,
        )

    def _add_for_tokens(self, tokens: int) -> None:
        token, size = self._target.token_record, self.capacity.page_size
        idle = tuple(metadata.pack(metadata.padding(of, tokens)) for of in (token, functions.TOKEN))
        place = partial(functions.place_tokens, token=token, record=self.place_record)
        self._all[f"place_tokens_{tokens}"] = Program(place, idle, read_by_host=False)
        accept = partial(functions.accept, token=token, page_size=size, schedules=self.schedules)
        lent = self._abstract_lent(small=(small := tokens <= MAX_TOKENS))
        self._all[f"accept_{tokens}"] = Program(accept, (*idle, lent), "body", small)


def _table_indices(target: Programs) -> tuple[int, int]:
    """Return where the embedding and the output head are among the target's weights."""
    [embedding] = target.indices_of(".model.embed_tokens")
    return embedding, next(iter(target.indices_of(".lm_head")), embedding)
