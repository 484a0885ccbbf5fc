"""A request that is served from host memory gets what one that never left the devices does."""

import jax
import pytest

from jaxllm import LLM, LoRARequest
from jaxllm.runtime.devices import cgroup
from jaxllm.types.errors import ConfigError
from tests.conftest import ON_GPU
from tests.llm.training import compiling_nothing, tensors_of
from tests.matching import assert_matches, random_prompt, scored
from tests.tiny_adapters import write_adapter
from tests.tiny_models import reference_model

pytestmark = pytest.mark.usefixtures("only_used_programs", "small_blocks")
slow = pytest.mark.slow
gpu_or_quick = pytest.mark.gpu if ON_GPU else lambda test: test

LIMITS = {
    "max_model_len": 128,
    "max_num_seqs": 2,
    "max_num_batched_tokens": 128,
    "num_gpu_blocks_override": 10,
    "kv_offloading_size": 0.01,
}
PROMPT = random_prompt(100)


@pytest.fixture
def small_blocks(monkeypatch):
    """So that a prompt is several blocks, and more than there are buffers."""
    for name in ("LARGE_GPU", "GPU", "CPU"):
        monkeypatch.setattr(f"jaxllm.runtime.planning.offload.{name}_BLOCK_BYTES", 40_000)
    monkeypatch.setattr("jaxllm.runtime.planning.offload.BUFFERS", {"caches": 2, "memories": 2})


def ask(llm, prompt=PROMPT, **arguments):
    return llm.generate(prompt, scored(6), use_tqdm=False, **arguments)[0]


def flush(llm, count=3):
    for seed in range(1, count + 1):
        ask(llm, random_prompt(100, seed))


def loaded_bytes(llm):
    return llm._client.stats().offload.loads.num_bytes


def exactly(output):
    [answer] = output.outputs
    logprobs = [{token: each.logprob for token, each in row.items()} for row in answer.logprobs]
    return output.num_cached_tokens, list(answer.token_ids), logprobs


def assert_returns_unchanged(llm, flushes=3):
    ask(llm)
    stayed = ask(llm)
    assert stayed.num_cached_tokens == 96
    flush(llm, flushes)
    before = loaded_bytes(llm)
    returned = ask(llm)
    assert loaded_bytes(llm) > before
    assert exactly(returned) == exactly(stayed)
    return returned


@gpu_or_quick
def test_logprobs_are_the_same_bit_for_bit_and_nothing_compiles(tiny):
    with LLM(tiny(), dtype="float32", **LIMITS) as llm:
        for _ in range(2):  # the programs of the steps
            ask(llm)
        with compiling_nothing():
            returned = assert_returns_unchanged(llm)
    assert_matches(returned, reference_model(tiny()))


@pytest.mark.parametrize(
    ("family", "options"),
    [
        pytest.param("qwen3_5", {}, marks=slow),
        pytest.param(
            "qwen3_5", {"tensor_parallel_size": 2, "pipeline_parallel_size": 2}, marks=slow
        ),
        pytest.param("gemma3_text", {}, marks=slow),
        pytest.param("gpt_oss", {"pipeline_parallel_size": 2}, marks=slow),
        pytest.param("llama", {"tensor_parallel_size": 3}, marks=slow),
        pytest.param("llama", {"kv_cache_dtype": "fp8", "dtype": "bfloat16"}, marks=slow),
    ],
)
def test_every_kind_of_cache_comes_back_unchanged(tiny, family, options):
    with LLM(tiny(family), **LIMITS, **options) as llm:
        returned = assert_returns_unchanged(llm, flushes=16 if family == "qwen3_5" else 3)
    if "dtype" not in options:
        assert_matches(returned, reference_model(tiny(family)))


@slow
def test_a_draft_models_cache_comes_back_with_the_targets(tiny):
    """The model drafts for itself, so only a wrong cache would have a draft token rejected."""
    speculation = {"model": str(tiny()), "num_speculative_tokens": 2}
    with LLM(tiny(), speculative_config=speculation, **LIMITS) as llm:
        assert_returns_unchanged(llm)
        stats = llm._client.stats()
    assert stats.num_accepted_tokens == stats.num_draft_tokens > 0


@slow
def test_a_load_into_the_tail_takes_it_from_the_packed_weights(tiny, monkeypatch, caplog):
    monkeypatch.setattr("jaxllm.engine.tail.CALM_STEPS", 8)
    caplog.set_level("INFO", "jaxllm")
    options = {"dtype": "bfloat16", "packed_weights": "on", "num_gpu_blocks_override": 36}
    with LLM(tiny(), **LIMITS | options) as llm:
        ask(llm)
        stayed = ask(llm)
        short = llm.generate(random_prompt(3), scored(20))[0]
        assert "The packed weights return" in caplog.text
        assert exactly(ask(llm))[:2] == exactly(stayed)[:2] and loaded_bytes(llm)
        assert exactly(llm.generate(random_prompt(3), scored(20))[0])[1] == exactly(short)[1]


@slow
def test_a_batch_that_is_preempted_and_loads_beside_decodes_matches_transformers(tiny):
    prompts = [random_prompt(length) for length in (70, 33, 50, 64, 17, 81)]
    with LLM(tiny(), **LIMITS | {"max_num_seqs": 4}) as llm:
        outputs = llm.generate(prompts * 3, scored(40))
        stats = llm._client.stats()
    assert stats.num_preemptions and stats.offload.loads.num_bytes
    for output in outputs:
        assert_matches(output, reference_model(tiny()))


@slow
def test_a_salt_and_an_adapter_have_entries_of_their_own(tiny, tmp_path):
    lora = LoRARequest("one", 1, write_adapter(tmp_path, tiny()))
    ways = [{}, {"prompt": PROMPT | {"cache_salt": "mine"}}, {"lora_request": lora}]
    with LLM(tiny(), enable_lora=True, **LIMITS) as llm:
        firsts = [(ask(llm, **way), flush(llm))[0] for way in ways]
        seconds = [ask(llm, **way) for way in ways]
    assert [output.num_cached_tokens for output in firsts + seconds] == [0] * 3 + [96] * 3
    assert [exactly(each)[1] for each in seconds] == [exactly(each)[1] for each in firsts]


def test_an_update_and_a_sleep_empty_host_memory_and_offload_goes_on(tiny):
    others = sum(array.nbytes for array in jax.live_arrays())
    with LLM(tiny(), dtype="float32", **LIMITS) as llm:
        old = assert_returns_unchanged(llm)
        flush(llm)
        name = "model.layers.0.self_attn.v_proj.weight"
        llm.update_weights({name: -tensors_of(tiny())[name]})
        new = ask(llm)
        assert new.num_cached_tokens == 0 and exactly(new)[2] != exactly(old)[2]
        flush(llm)
        llm.sleep(level=1)
        assert sum(array.nbytes for array in jax.live_arrays()) == others
        llm.wake_up()
        assert exactly(ask(llm)) == exactly(new)
        assert_returns_unchanged(llm)


@slow
def test_each_replica_has_host_memory_of_its_own(tiny):
    prompts = [random_prompt(100, seed) for seed in range(8)]
    with LLM(tiny(), data_parallel_size=2, **LIMITS) as llm:
        llm.generate(prompts, scored(6))
        outputs = llm.generate(prompts, scored(6))
        assert all(llm._client.stats(replica).offload.stores.num_bytes for replica in (0, 1))
    assert sum(output.num_cached_tokens for output in outputs) > 2 * 96
    for output in outputs:
        assert_matches(output, reference_model(tiny()))


def test_more_than_the_host_has_is_refused(tiny):
    with pytest.raises(ConfigError, match=r"--kv-offloading-size needs 1000000.00 GiB.*Lower it"):
        LLM(tiny(), **LIMITS | {"kv_offloading_size": 10**6})


def test_replicas_must_fit_the_containers_limit_together(tiny, monkeypatch):
    monkeypatch.setattr(cgroup, "room", lambda: [2**30 + 2**24])
    with pytest.raises(ConfigError, match=r"each of 2 replicas.*container's memory limit"):
        LLM(tiny(), data_parallel_size=2, **LIMITS)


def test_a_size_that_holds_no_page_is_refused(tiny):
    with pytest.raises(ConfigError, match="the least that this model could keep there"):
        LLM(tiny(), **LIMITS | {"kv_offloading_size": 1e-7})
