"""A real model, which would write more than a schema lists, behind OpenAI's client."""

import json
from typing import Annotated

import openai
import pytest
from pydantic import BaseModel, Field

from tests.frontend.json_schema.test_pydantic import Cat, Dog
from tests.server.harness import serving
from tests.server.http.support import openai_client

pytestmark = pytest.mark.slow

NAME = {"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]}


@pytest.fixture(scope="module")
def ask(smol, tmp_path_factory):
    flags = ("--dtype=float32", "--max-model-len=256", "--served-model-name=m")
    with (
        serving(tmp_path_factory.mktemp("smol"), smol, *flags) as server,
        openai_client(server.ready().url) as client,
    ):

        def ask(text, **fields):
            messages = [{"role": "user", "content": text}]
            answer = client.chat.completions.create(
                model="m", messages=messages, temperature=0, max_tokens=120, **fields
            )
            return answer.choices[0].message

        yield ask


def formatted(schema, **strict):
    return {"type": "json_schema", "json_schema": {"name": "a", "schema": schema, **strict}}


def tool(name, parameters=None, **strict):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **strict}}


@pytest.mark.parametrize(
    "text",
    [
        "Describe a person in JSON: name, age, city and job.",
        'Repeat exactly: {"name": "a", "tag": 1, "tag": 2, "name": "b"}',
    ],
)
def test_no_key_is_invented_or_repeated(ask, text):
    (call,) = ask(text, tools=[tool("f", NAME)], tool_choice=tool("f")).tool_calls
    for answer in (ask(text, response_format=formatted(NAME)).content, call.function.arguments):
        assert [key for key, _ in json.loads(answer, object_pairs_hook=list)] == ["name"]


@pytest.mark.parametrize("ids", [[1180591620717411303, 1180591620717411999], [10**25 + 1]])
def test_a_long_id_arrives_digit_for_digit(ask, ids):
    parameters = {"properties": {"id": {"type": "integer", "enum": ids}}, "required": ["id"]}
    answer = ask("Get it.", tools=[tool("f", parameters, strict=True)], tool_choice=tool("f"))
    assert json.loads(answer.tool_calls[0].function.arguments)["id"] in ids


def test_pydantic_reads_a_union_whose_tag_has_a_default(ask):
    class Owner(BaseModel):
        pet: Annotated[Cat | Dog, Field(discriminator="kind")]

    answer = ask("Describe a pet as JSON.", response_format=formatted(Owner.model_json_schema()))
    Owner.model_validate_json(answer.content)


def test_look_ahead_is_refused_only_if_strict(ask):
    code = {"type": "string", "pattern": "^(?!00)[0-9]{4}$"}
    assert json.loads(ask("A year?", response_format=formatted(code)).content).isdigit()
    with pytest.raises(openai.BadRequestError, match="look-around"):
        ask("A year?", response_format=formatted(code, strict=True))


def test_only_an_allowed_tool_is_called(ask):
    allowed = {"mode": "required", "tools": [tool("b")]}
    choice = {"type": "allowed_tools", "allowed_tools": allowed}
    answer = ask("Call a.", tools=[tool("a"), tool("b")], tool_choice=choice)
    assert {call.function.name for call in answer.tool_calls} == {"b"}
