"""Ctrl-C and SIGTERM end a command wherever they land."""

import _thread
import signal
import sys
import threading
import time
import weakref
from contextlib import suppress

import pytest

from jaxllm import cli, interrupts
from jaxllm.interrupts import deferred_interrupt, deferred_signals, ended_by_signals, winding_down

PATIENCE = 60  # seconds; only a failing test waits this long

each_signal = pytest.mark.parametrize(
    ("number", "stop"), [(signal.SIGTERM, SystemExit), (signal.SIGINT, KeyboardInterrupt)]
)


@pytest.fixture(autouse=True)
def quick_reminders(monkeypatch):
    monkeypatch.setattr(interrupts, "_WAKE_SECONDS", 0.01)


def in_a_weak_references_callback(number):
    """As when it comes during an import, whose locks have such callbacks."""
    target = threading.Event()
    reference = weakref.ref(target, lambda _: signal.raise_signal(number))
    del target
    assert reference() is None


def under_a_bare_except(number):
    with suppress(BaseException):
        signal.raise_signal(number)


def just_before_a_wait(number):
    """The interpreter notes the signal, and the sleeping thread is not woken."""
    threading.Timer(0.05, _thread.interrupt_main, [number]).start()


@each_signal
@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize(
    "land", [in_a_weak_references_callback, under_a_bare_except, just_before_a_wait]
)
def test_a_signal_is_not_lost(land, number, stop):
    gave_up = threading.Event()
    timer = threading.Timer(PATIENCE, gave_up.set)
    timer.start()
    with pytest.raises(stop), ended_by_signals(on_sigterm=SystemExit):
        land(number)
        gave_up.wait()
    timer.cancel()
    assert not gave_up.is_set()


@each_signal
def test_only_a_second_signal_cuts_the_clean_up_short(number, stop):
    done = []
    with pytest.raises(stop), ended_by_signals(on_sigterm=SystemExit):
        try:
            signal.raise_signal(number)
        finally:
            time.sleep(0.1)
            try:
                raise OSError
            except OSError:
                time.sleep(0.1)
            done.append("drained")
            signal.raise_signal(number)
            done.append("went on")
    assert done == ["drained"]


@each_signal
def test_a_deferred_signal_waits_for_the_end_of_the_block(number, stop):
    done = []
    with pytest.raises(stop), ended_by_signals(on_sigterm=SystemExit):
        with deferred_signals():
            signal.raise_signal(number)
            time.sleep(0.1)
            done.append("imported")
        done.append("went on")
    assert done == ["imported"]


def test_a_signal_dropped_before_a_deferred_block_waits_for_its_end(monkeypatch):
    monkeypatch.setattr(interrupts, "_WAKE_SECONDS", PATIENCE)  # the test sends the reminder
    done = []
    with pytest.raises(SystemExit), ended_by_signals(on_sigterm=SystemExit):
        under_a_bare_except(signal.SIGTERM)
        with deferred_signals():
            signal.raise_signal(interrupts._REMINDER)
            done.append("started")
        done.append("went on")
    assert done == ["started"]


@pytest.mark.parametrize("command", ["generate", "chat", "plan --gpu h100", "check"])
def test_no_command_drops_a_ctrl_c(monkeypatch, command):
    def run(args):
        in_a_weak_references_callback(signal.SIGINT)
        time.sleep(5)
        return 0

    monkeypatch.setattr(getattr(cli, command.split()[0]), "run", run)
    assert cli.main(command.split()) == 130


def test_a_signal_that_was_dropped_before_an_inner_block_ends_that_too():
    done = []
    with pytest.raises(KeyboardInterrupt), ended_by_signals():
        under_a_bare_except(signal.SIGINT)
        with ended_by_signals(on_sigterm=SystemExit):
            time.sleep(5)
            done.append("served")
    assert not done


def test_a_signal_that_ended_an_inner_block_is_over():
    with ended_by_signals():
        with pytest.raises(KeyboardInterrupt), ended_by_signals():
            signal.raise_signal(signal.SIGINT)
        time.sleep(0.1)


@each_signal
def test_winding_down_is_cut_short_only_by_a_second_signal(number, stop):
    done = []
    with (
        pytest.raises(stop),
        ended_by_signals(on_sigterm=SystemExit),
        winding_down(lambda: done.append("asked")),
    ):
        signal.raise_signal(number)
        time.sleep(0.1)
        done.append("flushed")
        signal.raise_signal(number)
        done.append("went on")
    assert done == ["asked", "flushed"]


def test_sigterm_does_not_wait_for_an_import():
    done = []
    with pytest.raises(SystemExit), ended_by_signals(on_sigterm=SystemExit), deferred_interrupt():
        signal.raise_signal(signal.SIGTERM)
        done.append("imported")
    assert not done


def test_the_process_is_left_as_it_was():
    def state():
        wakeup = signal.set_wakeup_fd(-1)
        signal.set_wakeup_fd(wakeup)
        handlers = [signal.getsignal(number) for number in signal.Signals]
        reminders = [each for each in threading.enumerate() if each.name == "jaxllm-signals"]
        return handlers, wakeup, sys.unraisablehook, reminders

    before = state()
    with ended_by_signals(on_sigterm=SystemExit), deferred_signals():
        assert state() != before
    assert state() == before


def test_ctrl_c_stays_ignored_in_a_background_job():
    before = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        with ended_by_signals(on_sigterm=SystemExit), deferred_interrupt():
            assert signal.getsignal(signal.SIGINT) == signal.SIG_IGN
    finally:
        signal.signal(signal.SIGINT, before)
