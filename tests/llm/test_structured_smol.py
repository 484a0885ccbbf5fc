"""A real model fills real schemas."""

import json

import jsonschema
import pytest

from jaxllm import LLM, RequestError, SamplingParams
from jaxllm.sampling_params import StructuredOutputsParams
from tests.llm.schemas import SCHEMAS

NEWLINE = 198

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def llm(smol):
    with LLM(model=smol, dtype="float32", max_model_len=512, max_num_seqs=16) as model:
        yield model


def filling(schema, **settings):
    return SamplingParams(structured_outputs=StructuredOutputsParams(json=schema), **settings)


def is_valid(answer, schema):
    draft = jsonschema.validators.validator_for(schema)
    checker = draft(schema, format_checker=draft.FORMAT_CHECKER)
    return answer.finish_reason == "stop" and checker.is_valid(json.loads(answer.text))


def test_answers_follow_fifty_schemas(llm):
    chats = [[{"role": "user", "content": f"Give me {what} as JSON."}] for what in SCHEMAS]
    params = [filling(each, temperature=0.7, seed=0, max_tokens=300) for each in SCHEMAS.values()]
    answers = [output.outputs[0] for output in llm.chat(chats, params)]
    invalid = {
        what: answer.text
        for (what, schema), answer in zip(SCHEMAS.items(), answers, strict=True)
        if not is_valid(answer, schema)
    }
    assert len(answers) == 50 and not invalid, invalid


def test_a_bad_schema_is_refused_and_white_space_ends(llm):
    with pytest.raises(RequestError, match="nope"):
        llm.generate("JSON:", filling({"type": "nope"}))
    schema = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
    biased = filling(schema, temperature=0, max_tokens=200, logit_bias={NEWLINE: 20})
    free = SamplingParams(temperature=0, max_tokens=16)
    [alone] = llm.generate("The capital of France is", free)
    filled, beside = llm.generate(["JSON:", alone.prompt], [biased, free])
    assert NEWLINE in filled.outputs[0].token_ids
    assert is_valid(filled.outputs[0], schema)
    assert beside.outputs[0].token_ids == alone.outputs[0].token_ids
