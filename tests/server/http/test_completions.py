import json
import math
import shutil

import openai
import pytest

from jaxllm.server.http.openai import fields
from jaxllm.server.http.openai.completions import CompletionReply
from jaxllm.types.outputs import Delta, Logprob
from tests.server.http.support import (
    CHAT,
    COMPLETIONS,
    HELLO,
    Response,
    both_ways,
    curl,
    joined,
    post,
    served,
)
from tests.server.reciter import alphabet, tokens
from tests.tiny_models import BOS, EOS


def test_the_openai_package_and_curl_get_the_same_text(api):
    answer = api.openai.completions.create(model="alias", prompt="Hi")
    openai.types.Completion.model_validate(answer.model_dump())
    assert (answer.model, answer.id[:5]) == ("m", "cmpl-")
    assert (answer.choices[0].text, answer.choices[0].finish_reason) == (alphabet(16), "length")
    assert (answer.usage.prompt_tokens, answer.usage.total_tokens) == (3, 19)
    chunks = list(api.openai.completions.create(model="m", prompt="Hi", stream=True))
    assert "".join(chunk.choices[0].text for chunk in chunks) == alphabet(16)
    assert not any(chunk.usage for chunk in chunks)

    url = api.url + COMPLETIONS
    assert json.loads(curl(url, prompt="Hi"))["choices"][0]["text"] == alphabet(16)
    events = Response(200, {}, curl(url, "-N", prompt="Hi", stream=True)).events
    assert joined(events)[0]["text"] == alphabet(16)


@pytest.mark.parametrize(
    "prompt, texts",
    [
        ("Hé", ["Hé"]),
        (["A", "BC"], ["A", "BC"]),
        (tokens("Hé"), ["Hé"]),
        ([tokens("A"), [BOS, *tokens("BC")]], ["A", "<s>BC"]),
    ],
)
def test_each_form_of_prompt_is_echoed_before_each_of_its_answers(api, prompt, texts):
    answer = both_ways(api, COMPLETIONS, prompt=prompt, n=3, echo=True, max_tokens=4, logprobs=2)
    expected = [text + "abcd" for text in texts for _ in range(3)]
    assert [(each["index"], each["text"]) for each in answer["choices"]] == [*enumerate(expected)]
    assert answer["usage"]["completion_tokens"] == 4 * len(expected)


def test_logprobs_line_up_with_the_echoed_text(api):
    api.model.recite("Y")
    answer = both_ways(api, COMPLETIONS, prompt="a", echo=True, logprobs=2)
    a, top = -float(*tokens("a")), {"X": -0.25, "Y": -0.5}
    assert answer["choices"][0]["logprobs"] == {
        "tokens": ["<s>", "a", "Y", "</s>"],
        "text_offset": [0, 3, 4, 5],
        "token_logprobs": [None, a, -0.5, -EOS],
        "top_logprobs": [None, top | {"a": a}, top, top | {"</s>": -EOS}],
    }
    assert answer["choices"][0]["finish_reason"] == "stop"


def test_echo_with_no_new_tokens_scores_the_prompt(api):
    answer = both_ways(api, COMPLETIONS, prompt=tokens("aX"), echo=True, max_tokens=0, logprobs=0)
    (choice,) = answer["choices"]
    assert (choice["text"], choice["finish_reason"]) == ("aX", "length")
    assert choice["logprobs"]["token_logprobs"] == [None, -0.25]
    assert answer["usage"]["completion_tokens"] == 0
    plain = both_ways(api, COMPLETIONS, prompt="aX", echo=True, max_tokens=0)
    assert (plain["choices"][0]["text"], plain["choices"][0]["logprobs"]) == ("aX", None)


def test_an_answer_that_begins_before_the_first_waits_for_the_prompts_scores(api):
    asked = fields.Completion(prompt=tokens("aX"), n=2, echo=True, logprobs=0, stream=True)
    reply = CompletionReply(api.service, asked)
    position = {tokens("X")[0]: Logprob(-2.0)}
    assert not list(reply.stream(0, Delta(1, "X", tokens("X"), [position])))
    first = Delta(0, "X", tokens("X"), [position], [None, position])
    events = b"".join(reply.stream(0, first))
    choices = joined(Response(200, {}, events.decode() + "data: [DONE]\n\n").events)
    assert [each["logprobs"]["token_logprobs"] for each in choices] == [[None, -2, -2]] * 2


def test_logprobs_that_are_not_finite_stay_numbers(api):
    api.model.recite("XYZ")
    api.model.top_logprobs = [0.0, -math.inf, math.nan]
    expected = [0, -9999, -9999]
    answer = both_ways(api, COMPLETIONS, prompt="X", echo=True, logprobs=3, max_tokens=3)
    (choice,) = answer["choices"]
    assert choice["logprobs"]["token_logprobs"] == [None, 0, *expected]
    assert choice["logprobs"]["top_logprobs"][1] == dict(zip("XYZ", expected, strict=True))
    assert [each["logprob"] for each in choice["prompt_logprobs"][1].values()] == expected
    chat = both_ways(api, CHAT, messages=HELLO, logprobs=True, top_logprobs=3, max_tokens=3)
    content = chat["choices"][0]["logprobs"]["content"]
    assert [each["logprob"] for each in content] == expected
    assert [each["logprob"] for each in content[2]["top_logprobs"]] == expected


def test_stops_and_split_characters_stream_as_they_are_whole(api):
    api.model.recite("🦒 a\n\nb STOP c")
    (choice,) = both_ways(api, COMPLETIONS, prompt="Hi", stop="STOP", max_tokens=99)["choices"]
    assert (choice["text"], choice["stop_reason"]) == ("🦒 a\n\nb ", "STOP")
    (choice,) = both_ways(api, COMPLETIONS, prompt="Hi", stop_token_ids=tokens("a"))["choices"]
    assert (choice["text"], choice["stop_reason"]) == ("🦒 ", *tokens("a"))


def test_sampling_fields_reach_the_engine(api):
    settings = {
        "temperature": 0.5,
        "top_p": 0.25,
        "top_k": 7,
        "min_p": 0.125,
        "seed": 5,
        "presence_penalty": 1.0,
        "frequency_penalty": -1.0,
        "repetition_penalty": 1.5,
        "min_tokens": 2,
    }
    others = {"logit_bias": {"9": 3}, "ignore_eos": True, "max_tokens": "3", "n": 1.0}
    assert post(api, COMPLETIONS, prompt="Hi", **settings, **others).status == 200
    assert post(api, CHAT, messages=HELLO, **settings, **others).status == 200
    assert len(api.model.requests) == 2
    for request in api.model.requests:
        assert {name: getattr(request.sampler, name) for name in settings} == settings
        assert request.sampler.logit_bias == {9: 3}
        assert (request.max_tokens, request.stop_token_ids) == (3, [])


def test_null_is_as_good_as_leaving_a_field_out(api, logged):
    nulls = dict.fromkeys([*fields.Completion.__struct_fields__, "suffix", "best_of", "novel"])
    answer = post(api, COMPLETIONS, **nulls | {"prompt": "Hi"})
    assert answer.json["choices"][0]["text"] == alphabet(16)
    api.model.recite("Hello")
    nulls = dict.fromkeys(fields.Chat.__struct_fields__ + fields.Conversation.__struct_fields__)
    answer = post(api, CHAT, **nulls | {"messages": HELLO})
    assert answer.json["choices"][0]["message"]["content"] == "Hello"
    assert not [record for record in logged if "unknown" in record.getMessage()]


def test_token_ids_are_returned_in_place_of_text_on_request(api):
    extras = {"return_token_ids": True, "return_tokens_as_token_ids": True, "request_id": "mine"}
    answer = both_ways(
        api, COMPLETIONS, prompt="Hi", max_tokens=2, logprobs=0, add_special_tokens=False, **extras
    )
    (choice,) = answer["choices"]
    assert (choice["prompt_token_ids"], choice["token_ids"]) == (tokens("Hi"), tokens("ab"))
    assert choice["logprobs"]["tokens"] == [f"token_id:{id}" for id in tokens("ab")]
    assert answer["id"] == "cmpl-mine"


def test_a_server_with_no_tokenizer_speaks_in_ids(reciter_model, logged):
    with served(reciter_model, {"skip_tokenizer_init": True}) as api:
        answer = both_ways(api, COMPLETIONS, prompt=[7, 8], max_tokens=1, echo=True, logprobs=0)
        names = [f"token_id:{id}" for id in (7, 8, *tokens("a"))]
        assert answer["choices"][0]["logprobs"]["tokens"] == names
        assert "--skip-tokenizer-init" in post(api, CHAT, messages=HELLO).refused()["message"]


def test_usage_can_come_with_every_chunk(api):
    options = {"include_usage": True, "continuous_usage_stats": True}
    *chunks, last = post(api, COMPLETIONS, prompt="Hi", stream=True, stream_options=options).events
    so_far = 0
    for chunk in chunks:
        so_far += len(chunk["choices"][0]["text"])
        assert (chunk["usage"]["prompt_tokens"], chunk["usage"]["completion_tokens"]) == (3, so_far)
    assert last["usage"]["total_tokens"] == 19 and last["usage"]["prompt_tokens_details"] is None


def test_cached_tokens_are_counted_if_the_operator_allows(reciter_model):
    with served(reciter_model, enable_prompt_tokens_details=True) as api:
        usages = [api.openai.completions.create(model="m", prompt="x" * 40).usage for _ in range(2)]
    assert [usage.prompt_tokens_details.cached_tokens for usage in usages] == [0, 32]


@pytest.mark.parametrize(
    "extras, kept",
    [
        ({"truncate_prompt_tokens": 2}, "yz"),
        ({"truncate_prompt_tokens": 2, "truncation_side": "right"}, "ab"),
        ({"truncate_prompt_tokens": -1, "max_tokens": 4093}, "xyz"),
    ],
)
def test_a_prompt_is_cut_as_asked(api, extras, kept):
    api.model.recite("!")
    answer = post(api, COMPLETIONS, prompt=tokens(alphabet(26 * 200)), echo=True, **extras).json
    assert answer["choices"][0]["text"] == kept + "!"


def test_the_advertised_limit_is_the_enforced_one(api):
    limit = api.openai.models.list().data[0].max_model_len
    (choice,) = post(api, COMPLETIONS, prompt=[7] * (limit - 1)).json["choices"]
    assert (choice["text"], choice["finish_reason"]) == ("a", "length")
    assert post(api, COMPLETIONS, prompt=[7] * (limit - 2), max_tokens=2).status == 200
    for length, max_tokens in [(limit, None), (limit + 1, None), (limit - 2, 3)]:
        error = post(api, COMPLETIONS, prompt=[7] * length, max_tokens=max_tokens).refused()
        assert f"maximum context length is {limit}" in error["message"]
        assert str(length) in error["message"]


def test_max_new_tokens_is_the_models_default_or_the_operators_cap(reciter_model, tmp_path):
    folder = shutil.copytree(reciter_model, tmp_path / "model")
    (folder / "generation_config.json").write_text('{"max_new_tokens": 3, "temperature": 0.5}')
    for engine, lengths in [
        ({}, [3, 9]),
        ({"override_generation_config": {"max_new_tokens": 5}}, [5, 5]),
    ]:
        with served(folder, engine) as api:
            answers = [post(api, CHAT, messages=HELLO, max_tokens=n).json for n in (None, 9)]
            huge = post(api, CHAT, messages=HELLO, max_tokens=10**6)
        assert huge.status == (200 if engine else 400)
        assert [each["usage"]["completion_tokens"] for each in answers] == lengths
        assert api.model.requests[0].sampler.temperature == 0.5


@pytest.mark.parametrize(
    "wrong, named",
    [
        ({"prompt": ""}, "prompt"),
        ({"prompt": []}, "prompt"),
        ({"prompt": [[]]}, "prompt"),
        ({"prompt": None}, "prompt"),
        ({"prompt": 7}, "prompt"),
        ({"prompt": [259]}, "prompt_token_ids"),
        ({"prompt": [-1]}, "prompt_token_ids"),
        ({"prompt": [1.5], "echo": True}, "prompt_token_ids"),
        ({"prompt": ["a", 7]}, "prompt"),
        ({"prompt": [["a"]]}, "prompt_token_ids"),
        ({"prompt": ["a"] * 1025}, "at most 1024 prompts"),
        ({"prompt": ["a"] * 1024, "n": 17}, "times n"),
        ({"prompt": "a" * 999, "n": 999, "echo": True, "logprobs": 20}, "logprobs of prompts"),
        ({"logit_bias": {"259": 1}}, "logit_bias"),
        ({"stop_token_ids": [259]}, "stop_token_ids"),
        ({"top_k": 0.5}, "top_k"),
        ({"temperature": "nan"}, "temperature"),
        ({"n": 0}, "n must"),
        ({"logprobs": 1000000}, "logprobs"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"max_tokens": 10**30}, "max_tokens"),
        ({"truncate_prompt_tokens": 4096}, "truncate_prompt_tokens"),
        ({"stream_options": {"include_usage": True}}, "stream_options"),
        ({"stream": True, "prompt_logprobs": 1}, "prompt_logprobs"),
        ({"stream": True, "temperature": -1}, "temperature"),
        ({"request_id": "a\nb"}, "request_id"),
        ({"response_format": {"type": "xml"}}, "response_format"),
        ({"structured_outputs": {"regex": "a", "choice": ["a"]}}, "exactly one"),
        ({"guided_regex": "a", "response_format": {"type": "json_object"}}, "exactly one"),
        ({"suffix": "end"}, "suffix is not supported"),
        ({"best_of": 2}, "best_of is not supported"),
        ({"use_beam_search": True}, "use_beam_search is not supported"),
        ({"priority": 1}, "--scheduling-policy priority"),
    ],
)
def test_a_bad_request_is_refused_by_name_before_the_engine_sees_it(api, wrong, named):
    assert named in post(api, COMPLETIONS, **{"prompt": "Hi"} | wrong).refused()["message"]
    assert not api.model.requests


def test_the_openai_package_raises_its_own_errors(api):
    with pytest.raises(openai.NotFoundError, match="alias") as caught:
        api.openai.completions.create(model="other", prompt="Hi", stream=True)
    assert (caught.value.param, caught.value.type) == ("model", "NotFoundError")
    with pytest.raises(openai.BadRequestError) as caught:
        api.openai.completions.create(model="m", prompt="Hi", stop=["a", 1])
    assert caught.value.param == "stop"


def test_unknown_fields_are_logged_once_and_only_so_many(reciter_model, logged):
    def warnings():
        return [record.getMessage() for record in logged if "unknown field" in record.getMessage()]

    harmless = {"best_of": 1, "user": "me", "suffix": "", "cache_salt": "a"}
    with served(reciter_model, {"enable_prefix_caching": False}) as api:
        for _ in range(2):
            assert post(api, COMPLETIONS, prompt="Hi", **{"a\nb" * 99: 1}, **harmless).status == 200
        (warning,) = warnings()
        assert r"'a\nb" in warning and len(warning) < 200
        for batch in range(3):
            post(api, COMPLETIONS, prompt="Hi", **{f"f{batch}.{n}": 1 for n in range(200)})
    assert len(warnings()) == fields.MAX_LOGGED_FIELDS and "No more" in warnings()[-1]
