"""The garbage collector's threshold is the user's again once we are done."""

import gc

import pytest

from jaxllm.garbage import THRESHOLD, collecting_rarely


@pytest.fixture(autouse=True)
def restored():
    before = gc.get_threshold()
    yield
    gc.set_threshold(*before)


@pytest.mark.parametrize(("own", "within"), [(700, THRESHOLD), (0, 0), (10**6, 10**6)])
def test_overlapping_blocks_restore_the_threshold(own, within):
    gc.set_threshold(own, 7, 9)
    first = collecting_rarely()
    first.__enter__()
    with pytest.raises(KeyboardInterrupt), collecting_rarely():
        assert gc.get_threshold() == (within, 7, 9)
        first.__exit__(None, None, None)
        raise KeyboardInterrupt
    assert gc.get_threshold() == (own, 7, 9)


def test_a_threshold_that_was_set_meanwhile_stays():
    with collecting_rarely():
        gc.set_threshold(123)
    assert gc.get_threshold()[0] == 123
