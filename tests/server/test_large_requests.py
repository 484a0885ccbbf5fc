"""A large request holds up no other, and takes no more memory than it must. Nothing is timed."""

import asyncio
import json
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import msgspec
import pytest

from jaxllm.frontend.tokenizer import Tokenizer
from jaxllm.server.admission.off_loop import MAX_IMAGE_REQUESTS_AT_ONCE
from jaxllm.v1 import inference_pb2 as pb
from tests.pictures import data_url, noise, saved, url_part, user
from tests.server.harness import PATIENCE, request
from tests.server.http.support import CHAT, COMPLETIONS, JSON, both_ways, connect, post, served
from tests.server.reciter import tokens

CONTEXT = 4096
LONG = "word " * 210_000
PROMPT = tokens("abcdefg" * 100)


@pytest.fixture(scope="module")
def api(reciter_model):
    with served(reciter_model, {"max_model_len": CONTEXT}) as server:
        server.model.step_seconds = 0
        yield server


def chat_of(text):
    return [{"role": "user", "content": text}]


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("is_chat", [False, True])
def test_a_text_of_any_length_can_be_truncated(api, side, is_chat):
    tokenizer, text = api.client.frontend.tokenizer, f"first {LONG} last"
    short = text[:100] + text[-100:]
    if is_chat:
        whole = tokenizer.apply_chat_template(chat_of(short), add_generation_prompt=True)
        path, fields, given = CHAT, {"messages": chat_of(text)}, pb.Chat(messages=chat_of(text))
    else:
        whole, path, fields, given = tokenizer(short), COMPLETIONS, {"prompt": text}, text
    api.model.requests.clear()
    fields |= {"truncate_prompt_tokens": 20, "truncation_side": side, "max_tokens": 1}
    assert post(api, path, **fields).status == 200
    asked = request(given, max_tokens=1)
    asked.truncate_prompt_tokens = 20
    asked.truncation_side = f"TRUNCATION_SIDE_{side.upper()}"
    api.stub.Generate(asked)
    expected = whole.input_ids[-20:] if side == "left" else whole.input_ids[:20]
    assert [list(each.prompt_token_ids) for each in api.model.requests] == [expected] * 2


@pytest.mark.parametrize("path", [COMPLETIONS, CHAT])
def test_a_text_that_cannot_fit_is_refused_before_it_is_all_tokenized(api, path, monkeypatch):
    sizes, encode, text = [], Tokenizer.encode, LONG[:1_000_000]
    monkeypatch.setattr(
        Tokenizer, "encode", lambda *args, **how: sizes.append(len(args[1])) or encode(*args, **how)
    )
    fields = {"messages": chat_of(text)} if path == CHAT else {"prompt": text}
    error = post(api, path, **fields).refused()
    assert error["message"].startswith(f"This model's maximum context length is {CONTEXT} tokens")
    assert error["param"] == "input_tokens" and sum(sizes) < len(text) / 10


def test_a_text_far_beyond_the_context_can_still_be_counted(api):
    tokenizer, text = api.client.frontend.tokenizer, LONG[:150_000]
    answer = post(api, "/tokenize", prompt=text, return_token_strs=True).json
    assert answer["tokens"] == tokenizer.encode(text)
    assert answer["token_strs"] == tokenizer.tokenize(text, add_special_tokens=True)
    whole = tokenizer.apply_chat_template(chat_of(text), add_generation_prompt=True).input_ids
    assert post(api, "/tokenize", messages=chat_of(text)).json["tokens"] == whole
    assert (
        api.stub.Tokenize(pb.TokenizeRequest(chat={"messages": chat_of(text)})).token_ids == whole
    )


@pytest.mark.parametrize("size", [100_000, len(LONG)])
def test_a_small_request_passes_any_number_of_large_ones(api, monkeypatch, size):
    release, encode, count = threading.Event(), Tokenizer.encode, 34  # more than any pool's threads

    def held(self, text, **how):
        assert len(text) < 1000 or release.wait(PATIENCE)
        return encode(self, text[:10], **how)

    def send(number):
        if number % 2:
            return post(api, COMPLETIONS, prompt=LONG[:size], truncate_prompt_tokens=4)
        asked = request(LONG[:size], max_tokens=1)
        asked.truncate_prompt_tokens = 4
        return api.stub.Generate.future(asked).exception()

    monkeypatch.setattr(Tokenizer, "encode", held)
    with ThreadPoolExecutor(count) as clients:
        try:
            large = [clients.submit(send, number) for number in range(count)]
            admitted(api, count, large)
            assert api.stub.Generate(request("hello", max_tokens=1), timeout=20).choices
            assert post(api, COMPLETIONS, prompt="hello", max_tokens=1).status == 200
        finally:
            release.set()


def admitted(server, count, calls):
    async def all_in():
        while len(server.service._parts.admissions.open) < count:
            assert not any(call.done() for call in calls)
            await asyncio.sleep(0.01)

    server.run(asyncio.wait_for(all_in(), PATIENCE))


@contextmanager
def image_host(may_answer):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            may_answer.wait(PATIENCE)
            self.send_response(200)
            self.end_headers()
            self.wfile.write(saved(noise(8, 8)))

        def log_message(self, *_):
            pass

    class Host(ThreadingHTTPServer):
        request_queue_size = 128

    with Host(("127.0.0.1", 0), Handler) as host:
        threading.Thread(target=host.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{host.server_port}/a.png"
        finally:
            may_answer.set()
            host.shutdown()


def test_a_stalled_image_host_holds_up_only_its_own_requests(tiny, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    stalled, quick, count = threading.Event(), threading.Event(), MAX_IMAGE_REQUESTS_AT_ONCE + 2
    quick.set()

    def count_tokens(url):
        return post(server, "/tokenize", messages=user(url_part(url))).status

    with (
        served(tiny("gemma3"), {"allowed_media_domains": ["127.0.0.1"]}) as server,
        ThreadPoolExecutor(count) as clients,
        image_host(stalled) as slow_url,
        image_host(quick) as quick_url,
    ):
        waiting = [clients.submit(count_tokens, slow_url) for _ in range(count)]
        admitted(server, count, waiting)
        for url in (data_url(saved(noise(8, 8))), quick_url):
            assert count_tokens(url) == 200
            asked = pb.TokenizeRequest(text="<start_of_image>", images=[{"url": url}])
            assert server.stub.Tokenize(asked).token_ids
        assert not any(call.done() for call in waiting)
        stalled.set()
        assert [call.result() for call in waiting] == [200] * count


def test_a_long_answer_is_the_same_whole_streamed_and_over_grpc(api):
    fields = {"prompt": PROMPT, "n": 2, "max_tokens": 40, "logprobs": 3}
    choices = both_ways(api, COMPLETIONS, echo=True, **fields)["choices"]
    said = ("abcdefg" * 100 + "abcdefghijklmnopqrstuvwxyz" * 2)[:740]
    expected = [-float(each) for each in tokens(said)[1:]]  # as the model scores them
    for choice in choices:
        logprobs = choice["logprobs"]
        assert logprobs["tokens"] == list(said) and logprobs["text_offset"] == list(range(740))
        assert logprobs["token_logprobs"] == [None, *expected]
        assert [len(top) for top in logprobs["top_logprobs"][1:]] == [4] * 739
    asked = request(fields.pop("prompt"), prompt_logprobs=3, **fields)
    response, streamed = api.stub.Generate(asked), [[], []]
    for chunk in api.stub.GenerateStream(asked):
        streamed[chunk.delta.index] += [*chunk.prompt_logprobs, *chunk.delta.logprobs]
    assert streamed[0] == [*response.prompt_logprobs, *response.choices[0].logprobs]
    assert streamed[1] == list(response.choices[1].logprobs)
    assert [each.token.logprob for each in streamed[0]] == expected


LARGE_ANSWERS = {
    "echo": (COMPLETIONS, {"prompt": PROMPT, "echo": True, "logprobs": 3, "n": 8, "max_tokens": 1}),
    "answer": (COMPLETIONS, {"prompt": "a", "logprobs": 3, "max_tokens": 1000}),
    "chat": (CHAT, {"messages": chat_of("a"), "logprobs": True, "max_tokens": 1000}),
    "chat prompt": (CHAT, {"messages": chat_of("a" * 999), "prompt_logprobs": 3, "max_tokens": 1}),
}


@pytest.mark.parametrize(
    ("kind", "stream"), [*((kind, False) for kind in LARGE_ANSWERS), ("echo", True)]
)
def test_no_call_encodes_more_than_a_little_of_an_answer(api, monkeypatch, kind, stream):
    from jaxllm.server.http import long_json
    from jaxllm.server.http.openai import reply

    sizes, (path, fields) = [], LARGE_ANSWERS[kind]

    def counted(encode):
        return lambda *args: sizes.append(len(data := encode(*args))) or data

    monkeypatch.setattr(reply, "_encode", counted(msgspec.json.encode))
    monkeypatch.setattr(long_json.JsonWriter, "outline", counted(long_json.JsonWriter.outline))
    text = post(api, path, stream=stream, **fields).text
    assert sum(sizes) > 0.9 * len(text) and max(sizes) < len(text) / 20


def test_a_large_answer_is_never_held_whole(api):
    body = {
        "prompt": "a" * 4000,
        "echo": True,
        "return_token_ids": True,
        "n": 2000,
        "max_tokens": 1,
    }
    tracemalloc.start()
    try:
        with closing(connect(api)) as connection:
            connection.request("POST", COMPLETIONS, json.dumps(body), JSON)
            response, size = connection.getresponse(), 0
            while data := response.read(2**16):
                size += len(data)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert response.status == 200 and peak < size / 2
