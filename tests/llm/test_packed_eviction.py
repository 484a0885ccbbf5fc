"""The layers' packed copies lie in the cache's last pages, which overwrite them when needed."""

import logging
import re
from contextlib import contextmanager

import jax
import numpy as np
import pytest

from jaxllm import LLM, SamplingParams
from jaxllm.layers.groups import Group, PageShape
from jaxllm.runtime.device_memory import DeviceMemory
from jaxllm.runtime.devices import raw
from jaxllm.runtime.tail import Tail
from jaxllm.types.errors import EngineError
from tests.conftest import ON_GPU
from tests.llm.test_packed_weights import holds_a_copy
from tests.matching import random_prompt, scored
from tests.tiny_adapters import assert_as_close_as_peft
from tests.tiny_models import reference_model

pytestmark = pytest.mark.usefixtures("only_used_programs")
gpu_or_quick = pytest.mark.gpu if ON_GPU else lambda test: test

CALM = 8
OPTIONS = {
    "dtype": "bfloat16",
    "packed_weights": "on",
    "max_model_len": 256,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 128,
    "num_gpu_blocks_override": 36,  # of which the copy takes 33
}


@pytest.fixture
def tails(monkeypatch, caplog):
    """The tails of every KV cache made so far."""
    caplog.set_level(logging.INFO, "jaxllm")
    monkeypatch.setattr("jaxllm.engine.tail.CALM_STEPS", CALM)
    made, init = [], Tail.__init__
    monkeypatch.setattr(
        Tail, "__init__", lambda self, *rest: made.append(self) or init(self, *rest)
    )
    return made


@contextmanager
def compiling_only_programs():
    """Check that only step programs compile, which a server has done at its start."""
    names = []

    def note(event, duration_secs, fun_name="", **_):
        names.extend([fun_name] * ("backend_compile" in event))

    jax.monitoring.register_event_duration_secs_listener(note)
    try:
        yield
    finally:
        jax.monitoring.unregister_event_duration_listener(note)
    assert all(re.search("forward_|sample_|set_pages|handover", name) for name in names), names


def words_in(tails):
    """Copy the bits by their address, as JAX would keep what it has once read of an array."""
    found = []
    for view in (view.words for tail in tails for view in tail.views.values()):
        if not view.is_deleted():
            target = jax.device_put(
                np.zeros(view.shape, view.dtype), view.sharding, may_alias=False
            )
            raw.copy(view, target)
            found.append(np.array(target))
    return np.concatenate(found)


def assert_close(outputs, folder):
    assert_as_close_as_peft(outputs, folder, [None] * len(outputs), "bfloat16")


def changes(caplog):
    return ["give way" in line for line in caplog.messages if line.startswith("The packed")]


@compiling_only_programs()
def go_and_return(llm, tails, caplog):
    """Returns the outputs from before, during and after."""

    def alone(tokens):
        return llm.generate(random_prompt(3), scored(tokens))

    packed, before = words_in(tails), alone(4)
    caplog.clear()
    assert np.array_equal(words_in(tails), packed)
    burst = llm.generate([random_prompt(100, seed) for seed in range(4)], scored(CALM + 20))
    during = alone(4)
    assert changes(caplog) == [True] and (words_in(tails) != packed).mean() > 0.9
    during += alone(CALM)
    after = alone(4)
    assert changes(caplog) == [True, False] and np.array_equal(words_in(tails), packed)
    return before + burst + during + after


@gpu_or_quick
def test_packed_weights_are_evicted_and_restored_bit_for_bit(tiny, tails, caplog):
    folder = tiny(hidden_size=96)  # which fills the spare bits, so that many words look like NaN
    with LLM(folder, **OPTIONS | {"num_gpu_blocks_override": 44}) as llm:
        assert_close(go_and_return(llm, tails, caplog), folder)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"tensor_parallel_size": 2, "num_gpu_blocks_override": 44}),
        ("llama", {"pipeline_parallel_size": 2}),
        ("gemma3_text", {}),
        ("mistral", {"num_gpu_blocks_override": 36}),
    ],
)
def test_eviction_works_in_a_split_model_and_with_windows(tiny, tails, caplog, family, options):
    with LLM(tiny(family), **OPTIONS | options) as llm:
        assert_close(go_and_return(llm, tails, caplog), tiny(family))


@pytest.mark.slow
def test_eviction_works_with_an_fp8_cache(tiny, tails, caplog):
    options = OPTIONS | {"kv_cache_dtype": "fp8", "num_gpu_blocks_override": 72}
    with LLM(tiny(), **options) as llm:
        outputs = go_and_return(llm, tails, caplog)
    with LLM(tiny(), **options | {"packed_weights": "off"}) as plain:
        for output in outputs:
            [answer] = output.outputs
            whole = {"prompt_token_ids": [*output.prompt_token_ids, *answer.token_ids]}
            [again] = plain.generate(whole, SamplingParams(max_tokens=1, prompt_logprobs=0))
            theirs = again.prompt_logprobs[-len(answer.token_ids) :]
            each = zip(answer.token_ids, answer.logprobs, theirs, strict=True)
            assert np.mean([abs(a[id_].logprob - b[id_].logprob) for id_, a, b in each]) < 0.02


@pytest.mark.slow
def test_every_host_evicts_and_restores_at_the_same_step(tiny, tails, caplog, on_ranks):
    llm = on_ranks(tiny(), tensor_parallel_size=2, **OPTIONS | {"num_gpu_blocks_override": 44})
    outputs = llm.generate(random_prompt(200), scored(2))
    for _ in range(2):
        outputs += llm.generate(random_prompt(3), scored(CALM))
    assert changes(caplog) == [True, False]
    assert_close(outputs, tiny())


@pytest.mark.slow
def test_a_sleep_or_an_update_restores_the_packed_weights(tiny, tails, caplog):
    def negated(model):
        model.model.layers[0].mlp.down_proj.weight *= -1

    def push_out():
        llm.generate(random_prompt(200), scored(2))

    first, second = reference_model(tiny()), reference_model(tiny(edit=negated))
    with LLM(tiny(), **OPTIONS) as llm:
        push_out()
        llm.update_weights({name: each.numpy() for name, each in second.state_dict().items()})
        assert_close(go_and_return(llm, tails, caplog), tiny(edit=negated))
        push_out()
        llm.sleep(level=2)
        assert not holds_a_copy()
        llm.wake_up(tags=["kv_cache"])
        llm.update_weights({name: each.numpy() for name, each in first.state_dict().items()})
        llm.wake_up(tags=["weights"])
        assert_close(go_and_return(llm, tails, caplog), tiny())
    assert not holds_a_copy()


def test_a_table_of_split_pages_loses_only_the_entries_that_name_the_tail():
    tail = Tail([jax.device_put(np.zeros((4, 512), np.uint8))], 1, {})
    groups = [Group(None, (0,)), Group(None, (1,), PageShape(splits=2))]
    tables = tail.fill(None, [jax.device_put(np.arange(count)) for count in (4, 8)], groups)
    assert [table.tolist() for table in tables] == [[0, 1, 2, 0], [0, 1, 2, 3, 4, 5, 0, 0]]


def test_a_cache_that_has_moved_is_noticed():
    cache = jax.device_put(np.zeros((4, 512), np.uint8))
    tail = Tail([cache], 1, {})
    tail.check([cache])
    with pytest.raises(EngineError, match="has moved"):
        tail.check([cache.copy()])


@pytest.mark.slow
def test_what_makes_the_cache_and_the_copy_compiles_while_weights_load(tiny, monkeypatch):
    allocate, allocated = DeviceMemory._allocate_cache, []

    def checked(self):
        with compiling_only_programs():
            allocated.append(allocate(self))

    monkeypatch.setattr(DeviceMemory, "_allocate_cache", checked)
    LLM(tiny(), load_format="dummy", **OPTIONS | {"max_num_seqs": 3}).close()
    assert allocated
