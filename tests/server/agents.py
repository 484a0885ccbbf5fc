"""A server for agents: a template with tools and reasoning, and a model that follows a script."""

import json
from collections import deque
from contextlib import contextmanager

import anthropic
import openai

from tests.server.harness import in_process
from tests.server.http.support import Scorer, engine_for, strict
from tests.server.reciter import tokens
from tests.tiny_models import EOS

# It takes instructions only at the start, as Qwen3.5's does, and writes calls as Hermes has them.
TEMPLATE = (
    "{{ bos_token }}{% for tool in tools or [] %}{{ tool | tojson }}\n{% endfor %}"
    "{% for message in messages %}"
    "{% if message.role == 'system' and not loop.first %}"
    "{{ raise_exception('Too late') }}{% endif %}"
    "<|turn|>{{ message.role }}:"
    "{% if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}"
    "{{ message.content }}"
    "{% for call in message.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>"
    "{% endfor %}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant:"
    "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
)
PARSERS = {
    "enable_auto_tool_choice": True,
    "tool_call_parser": "hermes",
    "reasoning_parser": "qwen3",
}
KEY, OTHER_KEY = "key", "other-key"
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}


def calling(name, **arguments):
    call = json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False)
    return f"<tool_call>{call}</tool_call>"


class Actor(Scorer):
    """Answers each request with the next of its lines, and repeats the last."""

    def __init__(self):
        super().__init__()
        self.step_seconds = 0
        self._lines = deque()

    def will_say(self, *lines):
        """Each line is text, or token ids."""
        self._lines = deque(
            [*tokens(each), EOS] if isinstance(each, str) else each for each in lines
        )
        self.requests.clear()

    def dispatch(self, plan):
        if plan.admissions and self._lines:
            self.script = self._lines.popleft()
        return super().dispatch(plan)


@contextmanager
def agent_server(folder, engine=None, **options):
    """Serve with both SDKs as clients. They validate each response and event strictly."""
    actor = Actor()
    options = {"served_model_name": ["m"], "api_key": [KEY, OTHER_KEY]} | options
    with (
        engine_for(folder, lambda *_, **__: actor, **engine or {}) as client,
        in_process(client, **options) as server,
        _sdk(openai, openai.OpenAI, f"{server.url}/v1") as server.openai,
        _sdk(anthropic, anthropic.Anthropic, server.url) as server.anthropic,
    ):
        server.model = actor
        server.prompts = lambda: [
            client.frontend.decode(request.prompt_token_ids[:]) for request in actor.requests
        ]
        yield server


def _sdk(package, client, url):
    direct = package.DefaultHttpxClient(trust_env=False)
    return client(
        base_url=url,
        api_key=KEY,
        max_retries=0,
        http_client=direct,
        _strict_response_validation=True,
    )


def named_events(response):
    """Return the data of a raw stream's events, each of which must repeat its name as its type."""
    *events, end = response.text.split("\n\n")
    assert not end
    parsed = []
    for name, data in (event.split("\n") for event in events):
        parsed.append(strict(data.removeprefix("data: ")))
        assert name == f"event: {parsed[-1]['type']}"
    return parsed
