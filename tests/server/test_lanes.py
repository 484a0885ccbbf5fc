"""Plain requests do not wait behind those that need a grammar, on either protocol."""

import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import grpc
import pytest

from jaxllm.frontend.grammars import trial
from jaxllm.server.admission import off_loop
from jaxllm.v1 import inference_pb2 as pb
from tests.server.harness import PATIENCE, request
from tests.server.http.support import CHAT, COMPLETIONS, HELLO, post, served

TOOLS = [{"type": "function", "function": {"name": "f"}}]
GRPC_CHAT = pb.Chat(
    messages=[{"role": "user", "content": "Hi"}], tools=[{"name": "g"}], tool_name="g"
)
CONSTRAINED = [
    (COMPLETIONS, {"prompt": "Hi", "structured_outputs": {"regex": "a"}}),
    (COMPLETIONS, {"prompt": "Hi", "guided_choice": ["a"]}),
    (CHAT, {"messages": HELLO, "response_format": {"type": "json_object"}}),
    (CHAT, {"messages": HELLO, "tools": TOOLS, "tool_choice": "required"}),
    request("Hi", structured_outputs={"regex": "b"}),
    request(GRPC_CHAT),
]


def test_plain_requests_are_answered_while_grammars_are_tried(reciter_model, monkeypatch):
    begun, release = threading.Semaphore(0), threading.Event()

    def stuck(_grammar):
        begun.release()
        release.wait()
        return "it was held"

    def send(asked):
        if isinstance(asked, tuple):
            return post(server, asked[0], **asked[1]).refused()["message"]
        with pytest.raises(grpc.RpcError) as refusal:
            server.stub.Generate(asked)
        return refusal.value.details()

    monkeypatch.setattr(trial, "fault", stuck)
    # So that any one of them would stop all plain requests, if it took their lane.
    monkeypatch.setattr(off_loop, "ThreadPoolExecutor", partial(ThreadPoolExecutor, 1))
    with served(reciter_model) as server, ThreadPoolExecutor(len(CONSTRAINED)) as clients:
        try:
            refusals = clients.map(send, CONSTRAINED)
            assert all(begun.acquire(timeout=PATIENCE) for _ in CONSTRAINED)
            assert post(server, "/tokenize", prompt="Hi").status == 200
            assert server.stub.Generate(request("Hi", max_tokens=1), timeout=PATIENCE).choices
        finally:
            release.set()
        assert all("it was held" in refusal for refusal in refusals)
