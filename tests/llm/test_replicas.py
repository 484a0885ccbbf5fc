"""Two replicas of a real model, each on a thread."""

import jax
import pytest

from jaxllm import LLM, GenerationError, LoRARequest, SamplingParams
from jaxllm.sampling_params import StructuredOutputsParams
from tests.llm.training import scattered, tensors_of, trained
from tests.matching import assert_matches, random_prompt, scored
from tests.tiny_adapters import reference_with_adapter, write_adapter
from tests.tiny_models import reference_model

slow = pytest.mark.slow
pytestmark = pytest.mark.skipif(jax.device_count() < 2, reason="needs two devices")

PROMPTS = [random_prompt(7, seed) for seed in range(2)]


@pytest.fixture(scope="module")
def llm(tiny):
    with LLM(tiny(), max_model_len=64, data_parallel_size=2, enable_lora=True) as model:
        yield model


def on_both(llm, params, prompts=PROMPTS, **arguments):
    before = [llm._client.stats(replica).num_steps for replica in range(2)]
    outputs = llm.generate(prompts, params, use_tqdm=False, **arguments)
    assert all(llm._client.stats(replica).num_steps > before[replica] for replica in range(2))
    return outputs


def test_replicas_match_transformers_and_sample_alike_from_a_seed(llm, tiny):
    for output in on_both(llm, scored(4)):
        assert_matches(output, reference_model(tiny()))
    outputs = on_both(llm, SamplingParams(seed=3, max_tokens=8, logprobs=0), PROMPTS[:1] * 2)
    assert outputs[0].outputs[0].token_ids == outputs[1].outputs[0].token_ids


@slow
def test_each_replica_has_devices_of_its_own(tiny):
    def holding():
        return {id(array): array for array in jax.live_arrays()}

    before = holding()
    with LLM(tiny(), max_model_len=64, data_parallel_size=2, tensor_parallel_size=2) as llm:
        arrays = [array for key, array in holding().items() if key not in before]
        meshes = {frozenset(device.id for device in array.devices()) for array in arrays}
        assert {mesh for mesh in meshes if len(mesh) > 1} == {frozenset({0, 1}), frozenset({2, 3})}
        for output in on_both(llm, scored(4)):
            assert_matches(output, reference_model(tiny()))


@slow
def test_replicas_serve_an_adapter_and_a_grammar(llm, tiny, tmp_path):
    lora = LoRARequest("x", 1, write_adapter(tmp_path, tiny(), seed=1))
    for output in on_both(llm, scored(4), lora_request=lora):
        assert_matches(output, reference_with_adapter(tiny(), lora.path))
    params = SamplingParams(structured_outputs=StructuredOutputsParams(choice=["yes"]))
    assert [output.outputs[0].text for output in on_both(llm, params)] == ["yes", "yes"]


@slow
def test_replicas_sleep_wake_and_take_new_weights(llm, tiny):
    for folder in (tiny(edit=trained), tiny()):
        llm.sleep(level=2)
        with pytest.raises(GenerationError, match=r"2 of 2 .* asleep"):
            llm.generate(PROMPTS, scored(1))
        llm.wake_up()
        llm.update_weights(scattered(tensors_of(folder)))
        for output in on_both(llm, scored(4)):
            assert_matches(output, reference_model(folder))
