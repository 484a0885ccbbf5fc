"""A child that dies is explained, and one that lives never outlives its parent."""

import asyncio
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from jaxllm.launch import Client
from jaxllm.types.errors import ConfigError, EngineError
from tests.launch import fakes
from tests.launch.helpers import (
    PATIENCE_SECONDS,
    assert_right,
    astream,
    open_stream,
    run,
    script,
    start,
)


def launch(folder, factory=fakes.working):
    return Client.in_child_process(fakes.options(folder), create_executor=factory)


@pytest.mark.parametrize(
    ("factory", "when"),
    [
        (fakes.crashing, "as it began"),
        (fakes.crashing_in_a_phase, "in the phase 'Outer'"),
        (fakes.crashing_after_a_phase, "after the phase 'Loading'"),
    ],
)
def test_a_native_crash_while_starting_names_the_signal_and_phase_and_leaves_a_stack(
    folder, capfd, factory, when
):
    with pytest.raises(EngineError, match=f"could not start.*SIGSEGV {when}"):
        launch(folder, factory)
    assert "in crashing" in capfd.readouterr().err


def test_a_bug_while_starting_is_named_and_leaves_a_stack(folder, capfd):
    with pytest.raises(EngineError, match="could not start: KeyError: 'lost'"):
        launch(folder, fakes.buggy)
    assert "in buggy" in capfd.readouterr().err


def test_a_missing_interpreter_is_reported(folder, monkeypatch):
    monkeypatch.setattr(sys, "executable", str(folder / "python"))
    with pytest.raises(EngineError, match="could not be started"):
        launch(folder)


@pytest.mark.parametrize(("token", "cause"), [(fakes.CRASH, "SIGSEGV"), (fakes.EXIT, "code 3")])
def test_a_child_that_dies_while_serving_ends_every_stream(folder, token, cause):
    with launch(folder) as client:
        stream = open_stream(client)
        with pytest.raises(EngineError, match=cause):
            run(client, start(client, [token]))
        with pytest.raises(EngineError, match=cause):
            list(stream)
        assert cause in str(client.failure)


def test_a_bad_tokenizer_does_not_wait_for_the_child(folder, tmp_path):
    broken = shutil.copytree(folder, tmp_path / "model")
    (broken / "tokenizer.json").write_text("{")
    before = psutil.Process().children()
    with pytest.raises(ConfigError, match="tokenizer"):
        launch(broken, fakes.hanging)
    assert psutil.Process().children() == before


def test_a_stuck_child_blocks_neither_senders_nor_closing(folder):
    async def main(client):
        # More than a socket holds.
        prompts = [[fakes.HANG], *[[1] * 90_000] * 20]
        tasks = []
        for prompt in prompts:
            tasks.append(asyncio.create_task(anext(astream(client, start(client, prompt)))))
            await asyncio.sleep(0)
        client.close()
        return await asyncio.gather(*tasks, return_exceptions=True)

    results = asyncio.run(main(launch(folder)))
    assert all(isinstance(result, EngineError) for result in results)


def test_the_child_outlives_the_thread_that_started_it(folder):
    with ThreadPoolExecutor(1) as pool:
        client = pool.submit(launch, folder).result()
    with client:
        generation = start(client, max_tokens=50)
        run(client, generation)
        assert_right(generation)


def test_the_child_ignores_ctrl_c_and_keeps_off_standard_output(folder, tmp_path):
    body = [
        "client = Client.in_child_process(options, create_executor=fakes.noisy)",
        "signal.signal(signal.SIGINT, lambda *_: print('interrupted'))",
        "os.killpg(os.getpid(), signal.SIGINT)",
        "print(len(helpers.run(client, helpers.start(client, max_tokens=50))))",
    ]
    out, err = script(tmp_path / "ctrl_c.py", folder, body).communicate(timeout=PATIENCE_SECONDS)
    assert out == "interrupted\n50\n", err
    assert "noise" in err


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere the child needs the GIL to notice")
def test_the_child_dies_with_a_parent_that_is_killed_while_it_compiles(folder, tmp_path):
    body = ["Client.in_child_process(options, create_executor=fakes.hanging)"]
    parent = script(tmp_path / "killed.py", folder, body)
    assert any(line.startswith("hanging") for line in parent.stderr)
    parent.kill()
    # The child holds the same standard error, which ends only when both are gone.
    parent.communicate(timeout=PATIENCE_SECONDS)
