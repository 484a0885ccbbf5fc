"""A model that needs no JAX. `python -m tests.server.reciter serve FOLDER` is jaxllm with it."""

import json
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from functools import partial
from string import ascii_lowercase
from types import SimpleNamespace

from jaxllm.config.options import EngineOptions
from jaxllm.frontend import Frontend
from jaxllm.launch import Client
from jaxllm.models.resolve import resolve
from jaxllm.progress import phase
from jaxllm.types.requests import TokenLogprobs
from jaxllm.types.step import Capacity, StepResult
from tests.tiny_models import BOS, EOS, SHAPE, byte_token, write_tokenizer

PROGRAM = [sys.executable, "-m", "tests.server.reciter"]
CONTEXT = 100_000
MAX_NUM_SEQS = 4
COMPILE_SECONDS = 3


def write_model(folder):
    config = SHAPE | {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "max_position_embeddings": CONTEXT,
    }
    (folder / "config.json").write_text(json.dumps(config))
    write_tokenizer(folder)
    return folder


def tokens(text):
    return [byte_token(byte) for byte in text.encode()]


def alphabet(length):
    return (ascii_lowercase * length)[:length]


class Reciter:
    """An executor that repeats its `script`. A few prompts are commands: see `_obey`."""

    def __init__(self, config=None, *, warm_up=None):
        self.capacity = Capacity(
            num_pages=MAX_NUM_SEQS * CONTEXT // 16,
            page_size=16,
            max_num_seqs=MAX_NUM_SEQS,
            max_num_batched_tokens=64,
        )
        self.script = tokens(ascii_lowercase)
        self.step_seconds = 0.001
        self.may_step = threading.Event()
        self.may_step.set()
        self._said = {}
        self._wants_logprobs = {}

    def recite(self, text):
        self.script = [*tokens(text), EOS]

    @contextmanager
    def held(self):
        self.may_step.clear()
        try:
            yield
        finally:
            self.may_step.set()

    def dispatch(self, plan):
        self.may_step.wait()
        time.sleep(self.step_seconds)
        for admission in plan.admissions:
            _obey(admission.request.prompt_token_ids)
            self._said[admission.slot] = len(admission.output_token_ids)
            self._wants_logprobs[admission.slot] = admission.request.sampler.logprobs is not None
        result = StepResult({}, {}, {})
        for chunk in plan.chunks:
            slot = chunk.slot
            if chunk.targets:
                result.prompt_logprobs[slot] = list(map(_certain, chunk.targets))
            if chunk.samples:
                result.token_ids[slot] = self.script[self._said[slot] % len(self.script)]
                self._said[slot] += 1
                if self._wants_logprobs[slot]:
                    result.logprobs[slot] = _certain(result.token_ids[slot])
        return lambda: result

    def begin(self, plan):
        def sample(masks):
            result = self.dispatch(plan)()
            for slot in plan.constrained:
                token_id = result.token_ids[slot]
                if slot not in masks:  # it is late, so a later step samples again
                    self._said[slot] -= 1
                    del result.token_ids[slot]
                    result.logprobs.pop(slot, None)
                elif masks[slot] is not None:
                    assert masks[slot][token_id >> 3] >> (token_id & 7) & 1, "it is masked"
            return lambda: result

        return SimpleNamespace(is_running=lambda: False, sample=sample)

    def close(self):
        pass


def _certain(token_id):
    return TokenLogprobs(token_id, 0.0, 1, [], []).packed()


def _obey(prompt):
    if prompt == [BOS, *tokens("raise")]:
        raise RuntimeError("the device is lost")
    if prompt == [BOS, *tokens("block")]:
        threading.Event().wait()
    if prompt == [BOS, *tokens("spawn")]:
        subprocess.Popen(["sleep", "600"])
    if prompt == [BOS, *tokens("compile")]:
        with phase("Compiling"):
            time.sleep(COMPILE_SECONDS)


@contextmanager
def reciting(folder, **options):
    """A client whose `reciter` runs on a thread."""
    reciter = Reciter()
    frontend = Frontend(resolve(EngineOptions(model=str(folder), load_format="dummy", **options)))
    with Client.in_thread(frontend, create_executor=lambda *_, **__: reciter) as client:
        client.reciter = reciter
        yield client


if __name__ == "__main__":
    from jaxllm.cli import main
    from tests.server import reciter  # the child process must find the class by this name

    Client.in_child_process = partial(Client.in_child_process, create_executor=reciter.Reciter)
    sys.exit(main([*sys.argv[1:], "--load-format=dummy"]))
