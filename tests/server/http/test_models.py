"""`jaxllm serve` with models that JAX runs."""

import json
import re

import jsonschema
import pytest

from tests.matching import TOLERANCE, log_softmax, random_prompt, reference_logits
from tests.pictures import data_url, noise, processor_of, saved, url_part, user
from tests.server.harness import serving
from tests.server.http.support import CHAT, COMPLETIONS, HELLO, both_ways, openai_client, post
from tests.tiny_models import reference_model

pytestmark = pytest.mark.slow

FLAG = {
    "type": "object",
    "properties": {"on": {"type": "boolean"}},
    "required": ["on"],
    "additionalProperties": False,
}
AS_IDS = {"return_token_ids": True, "return_tokens_as_token_ids": True}


def test_echoed_logprobs_are_those_of_transformers(server, model):
    prompts = [random_prompt(length)["prompt_token_ids"] for length in (5, 40)]
    with openai_client(server.url) as client:
        answer = client.completions.create(
            model=str(model), prompt=prompts, echo=True, logprobs=3, max_tokens=4, extra_body=AS_IDS
        )
    reference = reference_model(model)
    for prompt, choice in zip(prompts, answer.choices, strict=True):
        ids, logprobs = [*prompt, *choice.token_ids], choice.logprobs
        rows = log_softmax(reference_logits(reference, ids[:-1]))
        assert choice.token_ids == rows[len(prompt) - 1 :].argmax(axis=1).tolist()
        for row, id, own, top in zip(
            rows, ids[1:], logprobs.token_logprobs[1:], logprobs.top_logprobs[1:], strict=True
        ):
            assert own == pytest.approx(row[id], abs=TOLERANCE)
            expected = {f"token_id:{each}": row[each] for each in (id, *row.argsort()[-3:])}
            assert top == pytest.approx(expected, abs=TOLERANCE)


def test_seeded_samples_differ_from_each_other_and_stream_alike(server):
    sampled = {"n": 4, "seed": 7, "temperature": 1, "top_k": 0, "max_tokens": 16}
    for path, prompt in [(COMPLETIONS, {"prompt": "Hi"}), (CHAT, {"messages": HELLO})]:
        answer = both_ways(server, path, **prompt, **sampled, return_token_ids=True)
        assert len({tuple(choice["token_ids"]) for choice in answer["choices"]}) == 4


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "narrow",
    [{"top_k": 1}, {"temperature": 0.01, "top_p": 0.3}, {"structured_outputs": {"choice": ["a"]}}],
)
def test_a_narrow_choice_leaves_logprobs_valid(server, narrow, stream):
    response = post(server, COMPLETIONS, prompt="Hi", logprobs=5, stream=stream, **narrow)
    first = response.events[0] if stream else response.json
    assert first["choices"][0]["logprobs"]["token_logprobs"][0] <= 0


def test_each_way_to_ask_for_structured_output_is_enforced(server):
    def said(**fields):
        (choice,) = both_ways(server, CHAT, messages=HELLO, max_tokens=200, **fields)["choices"]
        assert choice["finish_reason"] == "stop"
        return choice["message"]["content"]

    wanted = {"type": "json_schema", "json_schema": {"name": "flag", "schema": FLAG}}
    jsonschema.validate(json.loads(said(response_format=wanted)), FLAG)
    jsonschema.validate(json.loads(said(guided_json=json.dumps(FLAG))), FLAG)
    assert re.fullmatch(r"\d{3}", said(structured_outputs={"regex": r"\d{3}", "json": None}))
    answer = post(server, COMPLETIONS, prompt="Hi", structured_outputs={"choice": ["yes", "no"]})
    assert answer.json["choices"][0]["text"] in ("yes", "no")
    bad = post(server, CHAT, messages=HELLO, structured_outputs={"json": {"type": "nope"}})
    assert "nope" in bad.refused()["message"]


@pytest.mark.parametrize(
    "tool_choice, reason",
    [("required", "tool_calls"), ({"type": "function", "function": {"name": "set"}}, "stop")],
)
def test_a_call_can_be_forced(server, tool_choice, reason):
    tools = [{"type": "function", "function": {"name": "set", "parameters": FLAG}}]
    forced = {"tools": tools, "tool_choice": tool_choice, "parallel_tool_calls": False}
    (choice,) = both_ways(server, CHAT, messages=HELLO, max_tokens=200, **forced)["choices"]
    (call,) = choice["message"]["tool_calls"]
    assert (call["function"]["name"], choice["finish_reason"]) == ("set", reason)
    jsonschema.validate(json.loads(call["function"]["arguments"]), FLAG)


def test_a_chat_with_an_image_is_answered(tiny, tmp_path):
    folder, image = tiny("gemma3"), noise(44, 20)
    inputs = processor_of(folder).apply_chat_template(
        user({"type": "text", "text": "See"}, {"type": "image", "image": image}),
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
    )
    expected = reference_model(folder)(**inputs).logits[0, -1].log_softmax(0).topk(3)

    def about(data):
        return user({"type": "text", "text": "See"}, url_part(data_url(data)))

    messages = about(saved(image))
    with serving(tmp_path, folder) as server, openai_client(server.ready().url) as client:
        cut_off = post(server, CHAT, messages=about(saved(image)[:300]))
        assert "cannot be decoded" in cut_off.refused()["message"]
        truncated = post(server, CHAT, messages=messages, truncate_prompt_tokens=5)
        assert "has images" in truncated.refused()["message"]
        tokenized = post(server, "/tokenize", messages=messages).json["tokens"]
        answer = client.chat.completions.create(
            model="", messages=messages, max_tokens=1, logprobs=True, top_logprobs=3
        )
    assert tokenized == inputs["input_ids"][0].tolist()
    top = [each.logprob for each in answer.choices[0].logprobs.content[0].top_logprobs]
    assert top == pytest.approx(expected.values.tolist(), abs=TOLERANCE)
    assert "Traceback" not in server.log
