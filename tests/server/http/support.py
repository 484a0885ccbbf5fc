"""A real server around a model that needs no JAX, and the clients that users reach it with."""

import http.client
import json
import os
import subprocess
from contextlib import closing, contextmanager
from typing import NamedTuple
from urllib.parse import urlsplit

import openai

from jaxllm.config.options import EngineOptions
from jaxllm.frontend import Frontend
from jaxllm.launch import Client
from jaxllm.models.resolve import resolve
from jaxllm.types.requests import TokenLogprobs
from tests.server.harness import PATIENCE, in_process
from tests.server.reciter import Reciter, tokens

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
JSON = {"Content-Type": "application/json"}
HELLO = [{"role": "user", "content": "Hi"}]
LIKELIEST = "XYZ"


class Scorer(Reciter):
    """A reciter that keeps its requests and adds logprobs.

    The tokens of `LIKELIEST` have `top_logprobs`, and any other token has minus its id.
    """

    def __init__(self):
        super().__init__()
        self.requests = []
        self.top_logprobs = [-0.25, -0.5, -0.75]
        self._samplers = {}

    def dispatch(self, plan):
        for admission in plan.admissions:
            self.requests.append(admission.request)
            self._samplers[admission.slot] = admission.request.sampler
        result = super().dispatch(plan)()
        for slot, row in result.logprobs.items():
            result.logprobs[slot] = self._scored(row, self._samplers[slot].logprobs)
        for slot, rows in result.prompt_logprobs.items():
            rows[:] = [self._scored(row, self._samplers[slot].prompt_logprobs) for row in rows]
        return lambda: result

    def _scored(self, row, count):
        token_id, top = TokenLogprobs.unpacked(row).token_id, tokens(LIKELIEST)
        rank = top.index(token_id) + 1 if token_id in top else 9
        logprob = self.top_logprobs[rank - 1] if token_id in top else -float(token_id)
        row = TokenLogprobs(token_id, logprob, rank, top[:count], self.top_logprobs[:count])
        return row.packed()


def engine_for(folder, executor, **options):
    frontend = Frontend(resolve(EngineOptions(model=str(folder), load_format="dummy", **options)))
    return Client.in_thread(frontend, create_executor=executor)


@contextmanager
def served(folder, engine=None, **options):
    scorer = Scorer()
    options = {"served_model_name": ["m", "alias"]} | options
    with (
        engine_for(folder, lambda *_, **__: scorer, **engine or {}) as client,
        in_process(client, **options) as server,
        openai_client(server.url) as server.openai,
    ):
        server.model = scorer
        yield server


def openai_client(url, key="none"):
    direct = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0, http_client=direct)


def strict(text):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(text, parse_constant=refuse)


class Response(NamedTuple):
    status: int
    headers: object
    text: str

    @property
    def json(self):
        return strict(self.text)

    @property
    def events(self):
        *events, done, end = self.text.split("\n\n")
        assert (done, end) == ("data: [DONE]", "")
        assert all(event.startswith("data: ") and "\n" not in event for event in events)
        return [strict(event.removeprefix("data: ")) for event in events]

    def refused(self, status=400):
        """Check that this is an error in OpenAI's shape, and return it."""
        assert self.status == status, self.text
        error = self.json["error"]
        assert error.keys() == {"message", "type", "param", "code"} and error["code"] == status
        return error


def connect(server):
    return http.client.HTTPConnection(urlsplit(server.url).netloc, timeout=PATIENCE)


def send(server, method, path, body=None, headers=JSON):
    with closing(connect(server)) as connection:
        connection.request(method, path, body, headers)
        return received(connection)


def received(connection):
    response = connection.getresponse()
    return Response(response.status, response.headers, response.read().decode())


def post(server, path, **fields):
    return send(server, "POST", path, json.dumps(fields))


def curl(url, *flags, **fields):
    command = ["curl", "-sS", "--fail-with-body", "--noproxy", "*", url, *map(os.fspath, flags)]
    if fields:
        command += ["-H", "Content-Type: application/json", "-d", "@-"]
    done = subprocess.run(
        command, input=json.dumps(fields), capture_output=True, text=True, timeout=PATIENCE
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def joined(chunks):
    """The choices that a stream's chunks add up to, in the shape of a whole answer's."""
    choices = {}
    for chunk in chunks:
        for part in chunk["choices"]:
            choice = choices.setdefault(part["index"], {})
            assert not choice.get("finish_reason")
            _add(choice, part)
    for choice in choices.values():
        if "delta" in choice:
            choice["message"] = message = choice.pop("delta")
            calls = {}
            for piece in message.get("tool_calls", ()):
                call = calls.setdefault(piece["index"], {})
                assert ("id" in piece) == ("name" in piece["function"]) == (not call)
                _add(call, piece)
            assert list(calls) == list(range(len(calls)))
            if calls:
                message["tool_calls"] = list(calls.values())
    return [choices[index] for index in range(len(choices))]


def _add(total, part):
    for key, value in part.items():
        if isinstance(value, dict):
            _add(total.setdefault(key, {}), value)
        elif value is not None:
            total[key] = total[key] + value if key in total and key != "index" else value


def _comparable(value):
    """Drop the fields that are empty, or that differ in each response."""
    if isinstance(value, list):
        return list(map(_comparable, value))
    if not isinstance(value, dict):
        return value
    skipped = {"prompt_logprobs", *(("id", "index") if "function" in value else ())}
    return {k: _comparable(v) for k, v in value.items() if k not in skipped and v not in (None, "")}


def both_ways(server, path, **fields):
    """Check that a request's stream adds up to its whole response, and return that."""
    whole = post(server, path, **fields)
    assert whole.status == 200, whole.text
    options = {"include_usage": True}
    *chunks, last = post(server, path, **fields, stream=True, stream_options=options).events
    assert _comparable(joined(chunks)) == _comparable(whole.json["choices"])
    assert last["choices"] == [] and len({chunk["id"] for chunk in (*chunks, last)}) == 1
    uncached = {"prompt_tokens_details": None}
    assert last["usage"] | uncached == whole.json["usage"] | uncached
    return whole.json
