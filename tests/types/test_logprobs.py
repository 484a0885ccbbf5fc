"""The forms that logprobs take on their way from the devices to the user."""

import dataclasses
import gc
import pickle

import numpy as np
import pytest

from jaxllm.runtime.step import logprobs
from jaxllm.types.logprobs import are_finite, pack_columns
from jaxllm.types.outputs import Logprob
from jaxllm.types.requests import TokenLogprobs


@pytest.mark.parametrize(("size", "top"), [(7, 7), (300, 0), (3000, 1), (3000, 20)])
def test_packed_rows_hold_what_numpy_computes(size, top):
    logits = np.random.default_rng(0).normal(0, 4, (3, size)).astype(np.float32)
    logits[2, 1] = np.nan
    chosen = np.array([0, 5, 6], np.int32)
    rows = pack_columns(*logprobs.columns_of(np.asarray(logprobs.compute(logits, chosen)), top))
    assert are_finite(rows[:2]) and not are_finite(rows)
    for packed, token_id, row in zip(rows[:2], chosen, logits.astype(float), strict=False):
        entry, order = TokenLogprobs.unpacked(packed), np.argsort(-row).tolist()
        expected = row - np.log(np.exp(row).sum())
        assert (entry.token_id, entry.rank) == (token_id, order.index(token_id) + 1)
        assert entry.top_token_ids == order[:top]
        values = [entry.logprob, *entry.top_logprobs]
        assert values == pytest.approx(expected[[token_id, *order[:top]]], abs=1e-5)
        assert entry.packed() == packed


def test_a_logprob_acts_as_a_dataclass_that_the_garbage_collector_ignores():
    entry = Logprob(-0.5, rank=2)
    assert not gc.is_tracked(entry)
    assert dataclasses.asdict(entry) == {"logprob": -0.5, "rank": 2, "decoded_token": None}
    assert dataclasses.replace(entry, rank=3) == Logprob(-0.5, 3) != entry
    assert pickle.loads(pickle.dumps(entry)) == entry
