"""Outputs are buffered and joined, but a request's end is delivered at once."""

import pytest

from jaxllm.launch import gathering
from jaxllm.types.errors import EngineError
from jaxllm.types.requests import EngineOutput


@pytest.fixture
def inbox(monkeypatch):
    monkeypatch.setattr(gathering, "MAX_HELD_SECONDS", 3600)
    inbox = gathering.GatheringInbox()
    inbox.put([EngineOutput(9, [9])])
    assert inbox.take() == [EngineOutput(9, [9])]
    return inbox


def test_outputs_are_joined_by_request_until_one_ends(inbox):
    inbox.put([EngineOutput(0, [1], None, [b"a"], num_cached_tokens=16), EngineOutput(1, [2])])
    inbox.put([EngineOutput(0, [3], None, [b"b"]), EngineOutput(1, [4])])
    assert inbox._bell.empty()
    inbox.put([EngineOutput(0, [5], "length", [b"c"]), EngineOutput(1, [], "error", error="NaN")])
    assert inbox.take() == [
        EngineOutput(0, [1, 3, 5], "length", [b"a", b"b", b"c"], num_cached_tokens=16),
        EngineOutput(1, [2, 4], "error", error="NaN"),
    ]


def test_the_number_of_buffered_outputs_is_bounded(inbox):
    inbox.put([EngineOutput(id_, [1]) for id_ in range(gathering.MAX_HELD_OUTPUTS)])
    assert not inbox._bell.empty()


def test_an_engines_death_is_delivered_at_once(inbox):
    inbox.put([EngineOutput(0, [1])])
    inbox.put(error := EngineError("It died."))
    assert inbox.take() is error
