"""allowed_token_ids, bad_words, thinking_token_budget and priority, on a tiny model."""

import re

import pytest
import torch

from jaxllm import LLM, GenerationError, RequestError, SamplingParams
from tests.tiny_models import EOS, byte_token, reference_model

PROMPT = [5, 9, 14, 3]
A, B, C = map(byte_token, b"abc")
REASONING = {"reasoning_start_str": "<(", "reasoning_end_str": "so)"}


@pytest.fixture(scope="module")
def llm(tiny):
    options = {"reasoning_config": REASONING, "scheduling_policy": "priority"}
    with LLM(tiny(), max_model_len=64, **options) as model:
        yield model


def answer(llm, prompt=PROMPT, **settings):
    params = SamplingParams(**{"temperature": 0, "max_tokens": 12} | settings)
    return llm.generate([prompt], params, use_tqdm=False)[0].outputs[0]


def greedy(tiny, count=12, **options):
    model, prompt = reference_model(tiny()), torch.tensor([PROMPT])
    settings = {"max_new_tokens": count, "do_sample": False, "eos_token_id": None}
    return model.generate(prompt, **settings, **options)[0, len(PROMPT) :].tolist()


def test_allowed_tokens_match_transformers_beside_a_free_request(llm, tiny):
    allowed = list(range(40, 60))
    params = [
        SamplingParams(temperature=0, max_tokens=12, ignore_eos=True, allowed_token_ids=each)
        for each in (allowed, None)
    ]
    outputs = llm.generate([PROMPT] * 2, params, use_tqdm=False)
    wanted = [greedy(tiny, prefix_allowed_tokens_fn=lambda *_: allowed), greedy(tiny)]
    assert [each.outputs[0].token_ids for each in outputs] == wanted


def test_bad_words_match_transformers(llm, tiny):
    letters = {"allowed_token_ids": [A, B, C]}
    free = answer(llm, **letters).text
    words = [free[:2], free[3:6]]
    ours = answer(llm, **letters, bad_words=words)
    banned = [[*map(byte_token, word.encode())] for word in words]
    theirs = greedy(tiny, prefix_allowed_tokens_fn=lambda *_: [A, B, C], bad_words_ids=banned)
    assert ours.token_ids == theirs and ours.text != free


def test_a_word_of_one_token_never_comes(llm):
    settings = {"allowed_token_ids": [A, B], "bad_words": ["a"], "logit_bias": {A: 100}}
    assert answer(llm, **settings).text == "b" * 12


def test_min_tokens_still_holds_under_the_rules(llm):
    settings = {"allowed_token_ids": [A, EOS], "logit_bias": {EOS: 100}, "min_tokens": 3}
    assert answer(llm, **settings).token_ids == [A, A, A, EOS]


def test_the_rules_narrow_a_grammar_and_fail_if_nothing_is_left(llm):
    settings = {"bad_words": ["aa"], "logit_bias": {A: 100}}
    assert answer(llm, structured_outputs={"regex": "[ab]{4}"}, **settings).text == "abab"
    with pytest.raises(GenerationError, match="No token can come after 1 tokens"):
        answer(llm, structured_outputs={"regex": "aa"}, **settings)


@pytest.mark.parametrize(
    ("prompt", "budget", "text"),
    [
        ("x<(", 3, "aaaso)aa"),
        ("x<(", 0, "so)aaaaa"),
        ("x<(bb", 3, "aso)aaaa"),  # what the prompt has thought counts too
        ("<(b)x", 0, "aaaaaaaa"),
        ("x<(", -1, "aaaaaaaa"),
    ],
)
def test_a_thought_is_ended_when_its_budget_is_spent(llm, prompt, budget, text):
    settings = {"allowed_token_ids": [A], "max_tokens": 8}
    assert answer(llm, prompt, thinking_token_budget=budget, **settings).text == text


def test_a_thought_that_the_model_opens_is_counted_from_there(llm):
    form = {"regex": r"x<\([a-z]*\)y"}
    text = answer(llm, structured_outputs=form, logit_bias={A: 100}, thinking_token_budget=2).text
    assert text == "x<(aaso)y"


def test_a_thought_that_the_model_ends_itself_is_left_alone(llm):
    form = {"regex": r"a\)[a-z]{6}"}
    settings = {"logit_bias": {A: 100}, "thinking_token_budget": 3}
    assert answer(llm, "<(", structured_outputs=form, **settings).text == "a)aaaaaa"


@pytest.mark.slow
def test_draft_tokens_do_not_get_round_the_rules(llm, tiny):
    settings = {"allowed_token_ids": [A, B], "bad_words": ["aaaa"], "logit_bias": {A: 100}}
    speculation = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1}
    with LLM(tiny(), max_model_len=64, speculative_config=speculation) as drafting:
        assert answer(drafting, "aaaaaaaa", **settings).text == "aaab" * 3
        with pytest.raises(RequestError, match="--reasoning-parser or --reasoning-config"):
            answer(drafting, thinking_token_budget=1)
        with pytest.raises(RequestError, match="--scheduling-policy priority"):
            drafting.generate("a", priority=[1])


def test_priorities_change_no_answer(llm):
    params = SamplingParams(temperature=0, max_tokens=4)
    plain, ranked = (
        [each.outputs[0] for each in llm.generate(["a", "b"], params, priority=priority)]
        for priority in (None, [5, -5])
    )
    assert plain == ranked
    with pytest.raises(RequestError, match="for each of 2 prompts"):
        llm.generate(["a", "b"], priority=[1])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"allowed_token_ids": []}, "is empty"),
        ({"allowed_token_ids": [10**6]}, "Each token id in allowed_token_ids"),
        ({"allowed_token_ids": [A], "bad_words": ["a"]}, "rules out every token"),
        ({"bad_words": [""]}, "1 to 128 characters"),
        ({"bad_words": [" "]}, "which is blank"),
        ({"thinking_token_budget": -2}, "from -1"),
    ],
)
def test_bad_rules_are_refused(llm, settings, message):
    with pytest.raises(RequestError, match=re.escape(message)):
        answer(llm, **settings)
