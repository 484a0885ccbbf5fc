"""What users of a real model see."""

import pytest

from jaxllm import LLM, SamplingParams
from tests.matching import assert_matches, scored
from tests.tiny_models import reference_model

ALPHABET = "a b c d e f"


@pytest.fixture(scope="module")
def llm(smol):
    with LLM(model=smol, dtype="float32", max_model_len=256) as model:
        yield model


def greedy(max_tokens, **settings):
    return SamplingParams(temperature=0, max_tokens=max_tokens, **settings)


def test_a_script_written_for_vllm_runs(llm):
    prompts = ["The capital of France is", ALPHABET]
    outputs = llm.generate(prompts, greedy(4, logprobs=3, prompt_logprobs=1))
    tokenizer = llm.get_tokenizer()
    assert [output.prompt for output in outputs] == prompts
    assert outputs[0].outputs[0].text.startswith(" Paris")
    for output in outputs:
        answer = output.outputs[0]
        assert output.finished and answer.finished()
        assert output.prompt_token_ids == tokenizer(output.prompt).input_ids
        assert answer.text == tokenizer.decode(answer.token_ids, skip_special_tokens=True)
        chosen = [answer.logprobs[i][token] for i, token in enumerate(answer.token_ids)]
        assert [entry.rank for entry in chosen] == [1] * 4
        assert "".join(entry.decoded_token for entry in chosen) == answer.text
        assert answer.cumulative_logprob == pytest.approx(sum(entry.logprob for entry in chosen))
        assert {len(position) for position in answer.logprobs} == {3}
        first, *rest = output.prompt_logprobs
        assert first is None
        assert [next(iter(position)) for position in rest] == output.prompt_token_ids[1:]

    messages = [{"role": "user", "content": "What is the capital of France?"}]
    [reply] = llm.chat(messages, greedy(40), use_tqdm=False)
    assert reply.prompt == tokenizer.apply_chat_template(
        messages, tokenize=False, add_generation_prompt=True
    )
    answer = reply.outputs[0]
    assert "Paris" in answer.text and "<|im_end|>" not in answer.text
    assert (answer.finish_reason, answer.stop_reason) == ("stop", None)
    assert answer.token_ids[-1] == tokenizer.eos_token_id


def test_tokens_and_logprobs_are_those_of_transformers(llm, smol):
    reference = reference_model(smol)
    prompts = ["The capital of France is", ALPHABET]
    for output in llm.generate(prompts, scored(12, prompt_logprobs=3)):
        assert_matches(output, reference)


@pytest.mark.parametrize(
    ("stop", "max_tokens", "expected"),
    [
        ("i j k", 8, (" g h ", "stop", "i j k")),
        ("h i x", 8, (" g h i j k l m n", "length", None)),
        ("i j", 3, (" g h i", "length", None)),
    ],
)
def test_a_stop_string_never_leaks_and_held_text_is_not_lost(llm, stop, max_tokens, expected):
    params = greedy(max_tokens, stop=stop)
    deltas = list(llm.stream(ALPHABET, params))
    text = "".join(delta.text for delta in deltas)
    assert (text, deltas[-1].finish_reason, deltas[-1].stop_reason) == expected
    [answer] = llm.generate(ALPHABET, params)[0].outputs
    assert (answer.text, answer.finish_reason, answer.stop_reason) == expected


def test_smol_adds_no_bos_to_a_plain_prompt(llm):
    [output] = llm.generate(ALPHABET, greedy(1))
    assert llm.get_tokenizer().bos_token_id not in output.prompt_token_ids


def test_bad_requests_are_refused_by_name_while_a_good_one_streams(llm):
    bad_requests = [
        ("prompt", "", {}),
        ("prompt", {"prompt_token_ids": []}, {}),
        ("prompt_token_ids", {"prompt_token_ids": [49152]}, {}),
        ("prompt_token_ids", {"prompt_token_ids": [-1]}, {}),
        ("logit_bias", "a", {"logit_bias": {49152: 1}}),
        ("stop_token_ids", "a", {"stop_token_ids": [49152]}),
        ("top_k", "a", {"top_k": 0.5}),
        ("logprobs", "a", {"logprobs": 1_000_000}),
    ]
    text = ""
    good = llm.stream(ALPHABET, greedy(len(bad_requests)))
    for delta, (field, prompt, settings) in zip(good, bad_requests, strict=True):
        text += delta.text
        params = SamplingParams()
        vars(params).update(settings)
        with pytest.raises(ValueError, match=field):
            llm.generate(prompt, params)
    assert text == " g h i j k l m n"


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_tiny_temperature_or_nucleus_gives_the_greedy_text(smol, dtype):
    settings = [*({"temperature": t} for t in (0, 1e-4, 1e-7, 1e-40)), {"top_p": 1e-9}]
    params = [SamplingParams(max_tokens=8, **each) for each in settings]
    with LLM(smol, dtype=dtype, max_model_len=64, max_num_seqs=5) as llm:
        outputs = llm.generate([ALPHABET] * 5, params)
    assert [output.outputs[0].text for output in outputs] == [" g h i j k l m n"] * 5
