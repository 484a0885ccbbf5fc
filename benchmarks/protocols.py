"""One streamed request in each of the server's protocols, greedy and to its full length."""

import json
from collections.abc import AsyncIterator, Callable
from string import ascii_lowercase
from typing import Any, NamedTuple

from benchmarks.engines import Tokens
from benchmarks.server import MODEL_NAME, Server
from benchmarks.tokenizer import TEMPLATE_TOKENS
from jaxllm.v1 import inference_pb2 as pb


class Usage(NamedTuple):
    """The tokens of a request, as the server counts them."""

    prompt: int
    answer: int


type Stream = AsyncIterator[str | Usage]  # the text of each chunk, and last of all the usage
type Protocol = Callable[[Server, Tokens, int], Stream]

_WITH_USAGE = {"stream_options": {"include_usage": True}}


async def grpc(server: Server, prompt: Tokens, tokens: int) -> Stream:
    sampling = pb.SamplingParams(max_tokens=tokens, temperature=0, ignore_eos=True)
    request = pb.GenerateRequest(token_ids=pb.TokenIds(ids=prompt), sampling=sampling)
    async for chunk in server.grpc.GenerateStream(request):
        yield chunk.delta.text
    yield Usage(chunk.usage.prompt_tokens, chunk.usage.completion_tokens)


async def completions(server: Server, prompt: Tokens, tokens: int) -> Stream:
    body = {"prompt": prompt, "max_tokens": tokens} | _WITH_USAGE
    async for chunk in _events(server, "/v1/completions", body):
        for choice in chunk["choices"]:
            yield choice["text"]
    yield Usage(chunk["usage"]["prompt_tokens"], chunk["usage"]["completion_tokens"])


async def chat(server: Server, prompt: Tokens, tokens: int) -> Stream:
    body = {"messages": _messages(prompt), "max_tokens": tokens} | _WITH_USAGE
    async for chunk in _events(server, "/v1/chat/completions", body):
        for choice in chunk["choices"]:
            yield choice["delta"].get("content", "")
    yield Usage(chunk["usage"]["prompt_tokens"], chunk["usage"]["completion_tokens"])


async def responses(server: Server, prompt: Tokens, tokens: int) -> Stream:
    body = {"input": _messages(prompt), "max_output_tokens": tokens}
    async for event in _events(server, "/v1/responses", body):
        if event["type"] == "response.output_text.delta":
            yield event["delta"]
    usage = event["response"]["usage"]
    yield Usage(usage["input_tokens"], usage["output_tokens"])


async def messages(server: Server, prompt: Tokens, tokens: int) -> Stream:
    body = {"messages": _messages(prompt), "max_tokens": tokens}
    async for event in _events(server, "/v1/messages", body):
        if event["type"] == "content_block_delta":
            yield event["delta"]["text"]
        elif event["type"] == "message_delta":
            usage = event["usage"]
            yield Usage(
                usage["input_tokens"] + usage["cache_read_input_tokens"], usage["output_tokens"]
            )


def _messages(prompt: Tokens) -> list[dict[str, str]]:
    """Returns a chat that the made-up tokenizer renders as many tokens as `prompt` has."""
    text = "".join(ascii_lowercase[token % 26] for token in prompt[TEMPLATE_TOKENS:])
    return [{"role": "user", "content": text}]


async def _events(server: Server, path: str, body: dict[str, Any]) -> AsyncIterator[Any]:
    body = body | {"model": MODEL_NAME, "temperature": 0, "ignore_eos": True, "stream": True}
    async with server.http.post(path, json=body, raise_for_status=True) as response:
        async for line in response.content:
            if line.startswith(b"data: {"):
                if "error" in (event := json.loads(line[6:])):
                    raise RuntimeError(f"{path} failed: {event['error']}")
                yield event


PROTOCOLS: dict[str, Protocol] = {
    each.__name__: each for each in (grpc, completions, chat, responses, messages)
}
