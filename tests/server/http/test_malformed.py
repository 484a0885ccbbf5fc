"""Every value of a full request is replaced in turn. None may fail the server or leak a place."""

import json

import pytest

from tests.server.agents import CITY, KEY
from tests.server.harness import wait_for
from tests.server.http.support import JSON, send

CALL = {"call_id": "a", "name": "f", "namespace": "n"}
FUNCTION = {"type": "function", "name": "f", "description": "d", "parameters": CITY, "strict": True}
GRAMMAR = {"type": "grammar", "syntax": "lark", "definition": "start: /a/"}
RESPONSES = {
    "model": "m",
    "instructions": "Be brief.",
    "input": [
        {"role": "user", "content": [{"type": "input_text", "text": "Hi"}]},
        {"type": "reasoning", "content": [], "summary": [{"text": "a"}], "encrypted_content": "b"},
        {"type": "function_call", "arguments": "{}", **CALL},
        {"type": "custom_tool_call", "input": "x", **CALL},
        {"type": "function_call_output", "call_id": "a", "output": "Sun"},
    ],
    "tools": [
        {"type": "namespace", "name": "n", "tools": [FUNCTION]},
        {"type": "custom", "name": "c", "format": GRAMMAR},
    ],
    "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [{"name": "c"}]},
    "text": {"format": {"type": "text"}, "verbosity": "medium"},
    "reasoning": {"effort": "low"},
    "include": ["reasoning.encrypted_content"],
    "metadata": {"a": "b"},
    "previous_response_id": None,
    "max_output_tokens": 1,
    "temperature": 1,
    "stream": False,
}
RESULT = [
    {"type": "document", "source": {"type": "content", "content": "a"}, "citations": {}},
    {"type": "search_result", "source": "a", "title": "b", "content": [{"text": "c"}]},
]
MESSAGES = {
    "model": "m",
    "system": [{"type": "text", "text": "Be brief."}],
    "messages": [
        {
            "role": "assistant",
            "content": [
                {"type": "thinking", "thinking": "", "signature": "jaxllm.é"},
                {"type": "tool_use", "id": "a", "name": "f", "input": {"city": "Rome"}},
            ],
        },
        {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": "a", "content": RESULT}],
        },
    ],
    "tools": [{"name": "f", "input_schema": CITY, "input_examples": [{}]}],
    "tool_choice": {"type": "auto", "disable_parallel_tool_use": True},
    "thinking": {"type": "enabled", "budget_tokens": 1, "display": "omitted"},
    "output_config": {"effort": "low", "format": None},
    "context_management": {"edits": []},
    "stop_sequences": ["z"],
    "max_tokens": 1,
    "top_k": 1,
    "stream": False,
}
REQUESTS = {
    "/v1/responses": RESPONSES,
    "/v1/responses/input_tokens": RESPONSES,
    "/v1/messages": MESSAGES,
    "/v1/messages/count_tokens": MESSAGES,
    "/invocations": {"messages": [{"role": "user", "content": "Be brief."}], "max_tokens": 2},
}
FEW = [None, [{}]]
MANY = [True, -1, 2**70, 1e308, "", "\0\n", [], {}, {"type": []}, {"id": "rs__"}, [[]], [None]]


def variants(value, replacements):
    """Yield the value with one of the values inside it replaced, for each of those."""
    inner = value.items() if isinstance(value, dict) else ()
    for key, each in enumerate(value) if isinstance(value, list) else inner:
        for changed in (*replacements, *variants(each, replacements)):
            copy = value.copy()
            copy[key] = changed
            yield copy


@pytest.mark.parametrize("replacements", [FEW, pytest.param(MANY, marks=pytest.mark.slow)], ids=len)
@pytest.mark.parametrize("path", REQUESTS)
def test_a_malformed_request_is_served_or_refused_with_a_message(agents, path, replacements):
    def post(body):
        return send(agents, "POST", path, body, JSON | {"x-api-key": KEY})

    valid = json.dumps(REQUESTS[path])
    assert post(valid).status == 200
    broken = [valid[:-1], "[]", "{}", valid.replace("brief", r"\ud800")]
    for body in (*broken, *map(json.dumps, variants(REQUESTS[path], replacements))):
        response = post(body)
        assert response.status in (200, 400, 404), (body, response.text)
        assert response.status == 200 or response.json["error"]["message"]
    wait_for(lambda: not agents.service._parts.admissions.num_taken)
