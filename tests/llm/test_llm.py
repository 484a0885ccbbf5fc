import io
import pickle
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
from tqdm import tqdm

from jaxllm import (
    LLM,
    ConfigError,
    EngineError,
    GenerationError,
    RequestError,
    SamplingParams,
    TextPrompt,
    TokensPrompt,
)
from tests.matching import assert_matches, random_prompt, scored
from tests.tiny_models import BOS, EOS, byte_token, reference_model

HELLO = [{"role": "user", "content": "Hello"}]
GREEDY = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True)
POISON = 5


def tokens(outputs):
    return [output.outputs[0].token_ids for output in outputs]


def assert_idle(llm):
    stats = llm._client.stats()
    assert (stats.num_running, stats.num_waiting) == (0, 0)


def test_generate_takes_one_prompt_or_many_in_any_form(llm):
    ids = [BOS, *map(byte_token, b"Hi")]
    forms = ["Hi", TextPrompt(prompt="Hi"), TokensPrompt(prompt_token_ids=ids), ids]
    [expected] = tokens(llm.generate("Hi", GREEDY))
    assert len(expected) == 6
    for form in [*forms, np.array(ids)]:
        assert tokens(llm.generate(form, GREEDY)) == [expected]
    for batch in (forms, iter(forms), np.array(["Hi"] * 4), np.array([ids] * 4)):
        assert tokens(llm.generate(batch, GREEDY)) == [expected] * 4
    assert llm.generate([]) == llm.chat([]) == []


def test_an_output_has_its_own_list_of_the_prompts_ids_as_plain_integers(llm):
    for given in ([7, 8, 9], [*np.arange(7, 10)]):
        [output] = llm.generate(given, GREEDY)
        given.clear()
        assert output.prompt_token_ids == [7, 8, 9]
        assert set(map(type, output.prompt_token_ids)) == {int}


def test_each_prompt_can_have_its_own_settings_and_outputs_keep_their_order(llm):
    params = [SamplingParams(n=n, max_tokens=m, ignore_eos=True) for n, m in [(1, 9), (3, 2)]]
    outputs = llm.generate(["long", "short"], params)
    assert [output.prompt for output in outputs] == ["long", "short"]
    assert [[(a.index, len(a.token_ids)) for a in output.outputs] for output in outputs] == [
        [(0, 9)],
        [(0, 2), (1, 2), (2, 2)],
    ]
    assert int(outputs[1].request_id) == int(outputs[0].request_id) + 1
    assert int(llm.generate("a", GREEDY)[0].request_id) == int(outputs[1].request_id) + 1
    assert pickle.loads(pickle.dumps(outputs)) == outputs


@pytest.mark.parametrize(
    ("prompts", "params", "message"),
    [
        (["a", "b", "c" * 100], GREEDY, "index 2.*101 tokens"),
        (["a", None], GREEDY, "index 1.*must be a string"),
        (["a", "b"], [GREEDY], "1 entries for 2 prompts"),
        ("a", {"temperature": 0}, "must be a jaxllm.SamplingParams"),
        (HELLO, GREEDY, "Messages go to chat"),
    ],
)
def test_a_bad_batch_is_refused_before_any_of_it_runs(llm, prompts, params, message):
    llm.generate("settle", SamplingParams(max_tokens=1))
    steps = llm._client.stats().num_steps
    with pytest.raises(RequestError, match=message):
        llm.generate(prompts, params)
    assert llm._client.stats().num_steps == steps


def test_every_route_has_exactly_one_bos(llm):
    [one] = llm.chat(HELLO, GREEDY)
    parts = [{"role": "user", "content": [{"type": "text", "text": "Hello"}]}]
    many = llm.chat([HELLO, parts], GREEDY)
    [plain] = llm.generate("Hello", GREEDY)
    assert [output.prompt_token_ids for output in many] == [one.prompt_token_ids] * 2
    for output in (one, plain):
        assert output.prompt_token_ids[0] == BOS and output.prompt_token_ids.count(BOS) == 1
    streamed = [token for delta in llm.stream(HELLO, GREEDY) for token in delta.token_ids]
    assert [streamed] == tokens([one])


def test_chat_and_stream_pass_their_options_to_the_template(llm):
    options = {
        "chat_template": "{{ messages[0].content }} {{ mood }} {{ tools[0].name }} "
        "{{ add_generation_prompt }}",
        "chat_template_kwargs": {"mood": "calm"},
        "tools": [{"name": "saw"}],
        "add_generation_prompt": False,
    }
    [output] = llm.chat(HELLO, GREEDY, **options)
    assert output.prompt == "Hello calm saw False"
    streamed = "".join(delta.text for delta in llm.stream(HELLO, GREEDY, **options))
    assert streamed == output.outputs[0].text
    with pytest.raises(RequestError, match="tools"):
        llm.stream("Hello", tools=[])
    with pytest.raises(RequestError, match=r"'temperature'.*SamplingParams"):
        llm.stream(HELLO, temperature=0)
    assert list(llm.stream("Hello", GREEDY, mm_processor_kwargs={}))[-1].finish_reason


def test_deltas_add_up_to_the_outputs(llm):
    params = SamplingParams(n=3, seed=1, max_tokens=20, logprobs=1)
    deltas = list(llm.stream("Hello", params))
    for answer in llm.generate("Hello", params)[0].outputs:
        own = [delta for delta in deltas if delta.index == answer.index]
        assert "".join(delta.text for delta in own) == answer.text
        assert [next(iter(row)) for delta in own for row in delta.logprobs] == answer.token_ids
        assert [delta.finish_reason for delta in own][-2:] == [None, answer.finish_reason]


def test_every_end_of_sequence_id_of_the_generation_config_stops(tiny, tmp_path):
    folder = shutil.copytree(tiny(), tmp_path / "model")
    (folder / "generation_config.json").write_text(
        '{"eos_token_id": [1, 6], "temperature": 0, "max_new_tokens": 3}'
    )
    with LLM(folder, max_model_len=64) as llm:
        forced = partial(SamplingParams, logit_bias={6: 100}, max_tokens=5)
        outputs = llm.generate(["a"] * 2, [forced(), forced(ignore_eos=True)])
        assert tokens(outputs) == [[6], [6] * 5]
        assert [output.outputs[0].finish_reason for output in outputs] == ["stop", "length"]

        assert llm.get_default_sampling_params() == SamplingParams(temperature=0, max_tokens=3)
        assert tokens(llm.generate("a")) == [tokens(llm.generate("a", GREEDY))[0][:3]]


def test_min_tokens_holds_off_the_end(llm):
    [output] = llm.generate("a", SamplingParams(temperature=0, logit_bias={EOS: 100}, min_tokens=3))
    assert output.outputs[0].token_ids.index(EOS) == 3


def test_the_advertised_length_is_the_enforced_one(llm):
    params = SamplingParams(max_tokens=None, temperature=0, ignore_eos=True)
    [answer] = llm.generate({"prompt_token_ids": [9] * 63}, params)[0].outputs
    assert (len(answer.token_ids), answer.finish_reason) == (1, "length")
    for length in (64, 65):
        with pytest.raises(RequestError, match=f"{length} tokens, but max_model_len is 64"):
            llm.generate({"prompt_token_ids": [9] * length}, params)


def test_only_prompts_with_the_same_cache_salt_share_pages(llm):
    def cached(**extras):
        prompts = [TokensPrompt(prompt_token_ids=[9] * 40), TextPrompt(prompt="salt" * 10)]
        outputs = llm.generate([prompt | extras for prompt in prompts], GREEDY)
        return [output.num_cached_tokens for output in outputs]

    assert llm.reset_prefix_cache()
    assert [cached(cache_salt=salt) for salt in ("a", "b", None)] == [[0, 0]] * 3
    assert [cached(cache_salt="a"), cached()] == [[32, 32]] * 2
    for wrong in ({"cache_salt": ["secret"]}, {"cache_salt": "secret", "a": 1}):
        with pytest.raises(RequestError) as refusal:
            cached(**wrong)
        assert "cache_salt" in str(refusal.value) and "secret" not in str(refusal.value)


def test_cached_tokens_are_reported_until_the_cache_is_reset(llm):
    def cached():
        return llm.generate({"prompt_token_ids": [7] * 40}, GREEDY)[0].num_cached_tokens

    assert [cached(), cached()] == [0, 32]
    assert llm.reset_prefix_cache()
    assert cached() == 0


def test_progress_is_shown_unless_switched_off(llm, capsys):
    llm.generate(["a", "b"], GREEDY)
    printed = capsys.readouterr()
    assert printed.out == "" and "2/2" in printed.err and "12 tokens" in printed.err
    custom = io.StringIO()
    llm.generate("a", GREEDY, use_tqdm=False)
    llm.generate("a", SamplingParams(n=2), use_tqdm=partial(tqdm, file=custom))
    assert "Generating" not in capsys.readouterr().err and "1/1" in custom.getvalue()


def test_an_interrupt_leaves_the_object_usable(llm):
    class Interrupting(tqdm):
        def update(self, n):
            self.get_lock().acquire()  # as tqdm does while it draws
            signal.raise_signal(signal.SIGINT)

    expected = tokens(llm.generate("a", GREEDY))
    endless = SamplingParams(n=200, max_tokens=None, ignore_eos=True)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt) as kept_as_in_a_notebook:
            llm.generate("a", endless, use_tqdm=Interrupting)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert kept_as_in_a_notebook.tb is not None
    logger = threading.Thread(target=tqdm.write, args=["as the engine does"], daemon=True)
    logger.start()
    logger.join(timeout=60)
    assert not logger.is_alive()
    assert_idle(llm)
    for _ in llm.stream("a", endless):
        break
    assert_idle(llm)
    assert tokens(llm.generate("a", GREEDY)) == expected


def test_threads_share_a_model(llm):
    prompts = list("abcdefgh")
    with ThreadPoolExecutor(4) as pool:
        apart = pool.map(lambda prompt: llm.generate(prompt, GREEDY, use_tqdm=False)[0], prompts)
    assert tokens(apart) == tokens(llm.generate(prompts, GREEDY))


def test_two_models_share_a_process_and_close_apart(llm, tiny):
    first = tokens(llm.generate("a", GREEDY))
    with LLM(tiny("qwen3"), max_model_len=64) as other:
        second = tokens(other.generate("a", GREEDY))
        pairs = list(zip(llm.stream("a", GREEDY), other.stream("a", GREEDY), strict=True))
    assert first != second
    assert [[pair[side].token_ids[0] for pair in pairs] for side in (0, 1)] == first + second
    other.close()
    with pytest.raises(EngineError, match="closed"):
        other.generate("a")
    assert tokens(llm.generate("a", GREEDY)) == first


def poison(model):
    model.get_input_embeddings().weight[POISON] = float("nan")


def test_a_request_that_fails_while_running_loses_no_other_output(tiny):
    with LLM(tiny(edit=poison), max_model_len=64) as llm:
        expected = tokens(llm.generate(["a", "b"], GREEDY))
        with pytest.raises(GenerationError, match=r"1 of 3 requests failed.*index 1") as caught:
            llm.generate(["a", [BOS, POISON], "b"], GREEDY)
        first, failed, last = pickle.loads(pickle.dumps(caught.value)).outputs
        assert failed is None and tokens([first, last]) == expected
        assert type(caught.value) is GenerationError
        with pytest.raises(GenerationError) as caught:
            list(llm.stream([BOS, POISON], GREEDY))
        assert caught.value.outputs == []


def test_vllms_other_call_arguments_are_taken_only_when_neutral(llm):
    for call, prompt in [(llm.generate, "a"), (llm.chat, HELLO)]:
        neutral = call(prompt, GREEDY, lora_request=None, tokenization_kwargs=None)
        assert tokens(neutral) == tokens(call(prompt, GREEDY))
        with pytest.raises(RequestError, match=r"tokenization_kwargs=.* is not supported"):
            call(prompt, tokenization_kwargs={"truncation": True})


def test_a_misspelt_option_is_refused(tiny):
    with pytest.raises(ConfigError, match="Did you mean 'max_model_len'"):
        LLM(tiny(), max_model_length=64)


@pytest.mark.slow
def test_beyond_the_models_limit_answers_are_still_transformers(tiny, monkeypatch):
    monkeypatch.setenv("VLLM_ALLOW_LONG_MAX_MODEL_LEN", "1")
    with LLM(tiny(max_position_embeddings=256), max_model_len=300, dtype="float32") as llm:
        [output] = llm.generate(random_prompt(280), scored(8))
    assert_matches(output, reference_model(tiny(max_position_embeddings=256)))
