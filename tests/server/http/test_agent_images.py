"""An image gives the same prompt on every protocol, in a user's message or a tool's result."""

import json

import pytest

from tests.pictures import data_url, noise, saved
from tests.server.http.support import post, served

TEXT = {"type": "text", "text": "See"}


def user(*parts):
    return [{"role": "user", "content": list(parts)}]


@pytest.mark.parametrize("in_result", [False, True])
def test_responses_and_messages_count_an_image_as_a_chat_does(tiny, logged, in_result):
    url = data_url(saved(noise(24, 24)))
    source = {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}
    chat = user(TEXT, {"type": "image_url", "image_url": {"url": url}})
    items = user(TEXT | {"type": "input_text"}, {"type": "input_image", "image_url": url})
    messages = user(TEXT, {"type": "image", "source": source})
    if in_result:
        chat[0]["role"] = "tool"
        items = [{"type": "function_call_output", "call_id": "a", "output": items[0]["content"]}]
        blocks = messages[0]["content"]
        messages = user({"type": "tool_result", "tool_use_id": "a", "content": blocks})
    with served(tiny("gemma3", max_position_embeddings=2048)) as server:
        expected = post(server, "/tokenize", messages=chat).json["count"]
        assert expected > post(server, "/tokenize", messages=user(TEXT)).json["count"]
        for path, body in [
            ("/v1/responses/input_tokens", {"input": items}),
            ("/v1/messages/count_tokens", {"messages": messages}),
        ]:
            assert post(server, path, **body).json["input_tokens"] == expected
            broken = json.loads(json.dumps(body).replace(source["data"], source["data"][:400]))
            assert "cannot be decoded" in post(server, path, **broken).text
