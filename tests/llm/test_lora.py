"""`lora_request` on a real model, against peft."""

import pytest

from jaxllm import LLM, ConfigError, LoRARequest, RequestError
from tests.matching import assert_matches, random_prompt, scored
from tests.tiny_adapters import reference_with_adapter, write_adapter
from tests.tiny_models import reference_model

HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def llm(tiny):
    with LLM(tiny(), max_model_len=96, enable_lora=True, max_loras=2, lora_dtype="auto") as model:
        yield model


@pytest.fixture(scope="module")
def loras(tiny, tmp_path_factory):
    return [
        LoRARequest(f"acme/{n}", n, write_adapter(tmp_path_factory.mktemp("lora"), tiny(), seed=n))
        for n in (1, 2)
    ]


def reference(base, lora):
    return reference_with_adapter(base, lora.path) if lora else reference_model(base)


def test_generate_takes_one_adapter_for_all_prompts_or_one_each(llm, tiny, loras):
    prompts = [random_prompt(length) for length in (5, 9, 12)]
    each = [loras[0], None, loras[1]]
    for given, expected in [(each, each), (loras[1], [loras[1]] * 3)]:
        outputs = llm.generate(prompts, scored(4), lora_request=given)
        assert [output.lora_request for output in outputs] == expected
        for output in outputs:
            assert_matches(output, reference(tiny(), output.lora_request))


@pytest.mark.slow
def test_chat_and_stream_take_an_adapter(llm, tiny, loras):
    tuned, base = llm.chat([HELLO] * 2, scored(6), lora_request=[loras[0], None])
    assert_matches(tuned, reference(tiny(), loras[0]))
    assert tuned.outputs[0].token_ids != base.outputs[0].token_ids
    for prompt in (HELLO, tuned.prompt_token_ids):
        deltas = llm.stream(prompt, scored(6), lora_request=loras[0])
        assert [id_ for delta in deltas for id_ in delta.token_ids] == tuned.outputs[0].token_ids


def test_overwritten_files_serve_neither_old_weights_nor_old_prefixes(llm, tiny, tmp_path):
    for seed, id_ in [(3, 10), (4, 11), (5, 11)]:
        lora = LoRARequest("x", id_, write_adapter(tmp_path, tiny(), seed=seed))
        for num_cached in (0, 48):
            [output] = llm.generate(random_prompt(64), scored(4), lora_request=lora)
            assert output.num_cached_tokens == num_cached
            assert_matches(output, reference(tiny(), lora))


@pytest.mark.slow
def test_target_modules_keep_room_for_some_adapters_and_refuse_the_others(tiny, loras, tmp_path):
    some = write_adapter(tmp_path, tiny(), target_modules=["v_proj", "down_proj"])
    options = {"max_model_len": 96, "enable_lora": True}
    with LLM(tiny(), lora_target_modules=["q_proj", "down_proj"], **options) as llm:
        with pytest.raises(RequestError, match="which --lora-target-modules leaves out"):
            llm.generate(random_prompt(5), lora_request=loras[0])
        [output] = llm.generate(random_prompt(5), scored(4), lora_request=LoRARequest("a", 9, some))
    assert_matches(output, reference_with_adapter(tiny(), some))
    with pytest.raises(ConfigError, match=r"names 'query', .*Choose from: down_proj, "):
        LLM(tiny(), lora_target_modules=["query"], **options)
