"""Which adapters stay in host memory, and what may happen to the files of the others."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from jaxllm import LLM, GenerationError
from jaxllm.checkpoints.lora.rows import AdapterReader
from jaxllm.runtime.adapters import AdapterLoader
from tests.matching import log_softmax, random_prompt, reference_logits, scored
from tests.server.harness import PATIENCE, wait_for
from tests.tiny_adapters import reference_with_adapter, write_adapter

PROMPT = random_prompt(8)


class Served:
    """An engine with one slot and room for two adapters on the host, used as a server uses it."""

    def __init__(self, llm, base, folder):
        self.client, self._base, self._folder = llm._client, base, folder
        self._logits = {}

    def write(self, name, seed):
        return write_adapter(self._folder / name, self._base, seed=seed)

    def load(self, name, seed):
        folder = self.write(name, seed)
        adapter = self.client.adapters.load(name, str(folder), replace=True)
        reference = reference_with_adapter(self._base, folder)
        self._logits[adapter] = reference_logits(reference, PROMPT["prompt_token_ids"])
        return adapter

    def check(self, adapter):
        """It must answer as peft did with the files of its load."""
        frontend = self.client.frontend
        [[(_, delta)]] = self.client.stream(
            [frontend.start(frontend.prompt(PROMPT), scored(1), adapter)]
        )
        if isinstance(delta, Exception):
            raise delta
        [token], [logprobs] = delta.token_ids, delta.logprobs
        expected = log_softmax(self._logits[adapter])[-1]
        assert logprobs[token].logprob == pytest.approx(expected.max(), abs=1e-3)


@pytest.fixture(scope="module")
def served(tiny, tmp_path_factory):
    with LLM(tiny(), max_model_len=32, enable_lora=True, max_cpu_loras=2) as llm:
        yield Served(llm, tiny(), tmp_path_factory.mktemp("adapters"))


@pytest.fixture
def hold(monkeypatch):
    """`hold(owner, method)` makes its next call wait, and gives the events (reached, go)."""
    reached, go = threading.Event(), threading.Event()

    def patch(owner, method):
        original = getattr(owner, method)

        def held(*arguments):
            if not reached.is_set():
                reached.set()
                assert go.wait(PATIENCE)
            return original(*arguments)

        monkeypatch.setattr(owner, method, held)
        return reached, go

    yield patch
    go.set()


def test_use_in_a_slot_counts_as_use_on_the_host(served):
    busy = served.load("busy", 1)
    shutil.rmtree(busy.folder)
    for seed in (2, 3):
        served.check(busy)
        other = served.load(f"other-{seed}", seed)
    served.check(other)
    served.check(busy)


def test_an_adapter_that_a_request_waits_for_outlasts_its_replacement(served, hold):
    first, old = served.load("first", 1), served.load("replaced", 2)
    reached, go = hold(AdapterLoader, "_install")
    with ThreadPoolExecutor() as pool:
        calls = [pool.submit(served.check, first)]
        assert reached.wait(PATIENCE)
        calls.append(pool.submit(served.check, old))
        wait_for(lambda: served.client.stats().num_waiting == 2)
        served.load("newer", 3)
        new = served.load("replaced", 4)
        go.set()
        for call in calls:
            call.result()
    served.check(new)


def test_a_slow_check_holds_up_no_swap(served, hold):
    known = served.load("known", 1)
    reached, go = hold(AdapterReader, "read")
    with ThreadPoolExecutor() as pool:
        loading = pool.submit(served.load, "slow", 2)
        assert reached.wait(PATIENCE)
        served.check(known)
        assert not loading.done()
        go.set()
        served.check(loading.result())


def test_files_are_read_again_only_if_they_give_the_same_weights(served):
    copied, retrained = served.load("copied", 1), served.load("retrained", 2)
    for seed in (3, 4):
        served.load(f"filler-{seed}", seed)
    served.write("copied", 1).joinpath("adapter_model.safetensors").chmod(0o600)
    served.write("retrained", 5)
    served.check(copied)
    with pytest.raises(GenerationError, match="have changed"):
        served.check(retrained)
