"""The requests of `benchmarks.stalls`. Each is built before it is timed, and checks its status."""

import asyncio
import io
import json
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

import numpy as np
from aiohttp import web

from benchmarks.server import Server
from jaxllm.v1 import inference_pb2 as pb

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
STALL_SECONDS = 2.0

type Send = Callable[[], Awaitable[object]]


class LargeRequests:
    """Builds the large requests.

    `shrink` divides every size. No two prompts start alike, unless a name says "cached".
    """

    def __init__(self, server: Server, vocab_size: int, context: int, shrink: int = 1) -> None:
        self._server, self._vocab_size, self._context = server, vocab_size, context
        self._shrink = shrink
        self._rng = np.random.default_rng(0)

    def ordinary(self, length: int) -> Send:
        return self._post(COMPLETIONS, prompt=self._ids(length), max_tokens=1)

    def of_text(self) -> Iterator[tuple[str, Send]]:
        post, scaled = self._post, self._scaled
        long = min(scaled(65_000), self._context - 16)
        yield f"{long:,} ids", self.ordinary(long)
        prompt, n = self._ids(long), scaled(512)
        yield f"{long:,} ids, n={n}", post(COMPLETIONS, prompt=prompt, n=n, max_tokens=1)
        yield "The same, cached, as a gRPC stream", self._grpc(prompt, True, n=n, max_tokens=1)
        n = scaled(4096)
        yield f"8 ids, n={n:,}", post(COMPLETIONS, prompt=self._ids(8), n=n, max_tokens=1)

        text = "word " * scaled(800_000)
        size = f"{len(text) / 1e6:g} MB"
        yield f"6 texts of {size}, refused", _at_once([post(COMPLETIONS, 400, prompt=text)] * 6)
        yield f"6 chats of {size}, refused", _at_once([post(CHAT, 400, messages=_chat(text))] * 6)
        cut = {"truncate_prompt_tokens": 4, "max_tokens": 1}
        yield f"A text of {size}, truncated", post(COMPLETIONS, prompt=text, **cut)
        yield "15 times that text, truncated", post(COMPLETIONS, prompt=text * 15, **cut)
        prompts = [self._ids(scaled(65_000))] * 60
        yield (
            f"60 lists of {len(prompts[0]):,} ids, truncated",
            post(COMPLETIONS, prompt=prompts, **cut),
        )
        prompts = [self._ids(16) for _ in range(scaled(1024))]
        yield f"{len(prompts):,} prompts of 16 ids", post(COMPLETIONS, prompt=prompts, max_tokens=1)
        text = text[: scaled(1_000_000)]
        yield (
            f"/tokenize, {len(text) / 1e6:g} MB",
            post("/tokenize", prompt=text, return_token_strs=True),
        )
        ids = self._ids(scaled(1_000_000))
        yield f"/detokenize, {len(ids):,} ids", post("/detokenize", tokens=ids)

        length, n = scaled(1000), scaled(64)
        echo = {"echo": True, "logprobs": 20, "n": n, "max_tokens": 1}
        yield (
            f"Echo of {length:,} ids, 20 logprobs, n={n}",
            post(COMPLETIONS, prompt=self._ids(length), **echo),
        )
        yield "The same, streamed", post(COMPLETIONS, prompt=self._ids(length), stream=True, **echo)
        length = scaled(8000)
        yield (
            f"20 prompt logprobs of {length:,} ids, by gRPC",
            self._grpc(self._ids(length), False, prompt_logprobs=20, max_tokens=1),
        )
        answers = {"n": n, "max_tokens": (length := scaled(200)), "ignore_eos": True}
        yield (
            f"A chat of {length} tokens, 20 logprobs, n={n}",
            post(CHAT, messages=_chat("Hi"), logprobs=True, top_logprobs=20, **answers),
        )
        stops = [f" {number}".ljust(1024, "x") for number in range(64)]
        yield (
            f"64 stop strings of 1,024 characters, n={n}",
            post(COMPLETIONS, prompt="Hi", stop=stops, **answers),
        )
        names = [f"field {number}" for number in range(scaled(500))]
        schema = {"properties": {name: {"type": "string"} for name in names}, "required": names}
        yield (
            f"A schema of {len(names)} properties, n={n}",
            post(COMPLETIONS, prompt="Hi", structured_outputs={"json": schema}, n=n, max_tokens=8),
        )

    def of_images(self, stalling_url: str) -> Iterator[tuple[str, Send]]:
        content = [{"type": "image_url", "image_url": {"url": stalling_url}}]
        send = self._post(CHAT, 400, messages=_chat(content))
        yield f"32 chats whose image's host stalls for {STALL_SECONDS:g} s", _at_once([send] * 32)

    def small(self, image_url: str | None) -> Send:
        if image_url is None:
            return self._post(COMPLETIONS, prompt="hello", max_tokens=1)
        content = [{"type": "image_url", "image_url": {"url": image_url}}]
        return self._post(CHAT, messages=_chat(content), max_tokens=1)

    def _scaled(self, size: int) -> int:
        return max(2, size // self._shrink)

    def _ids(self, length: int) -> list[int]:
        return self._rng.integers(0, self._vocab_size, length).tolist()

    def _post(self, path: str, status: int = 200, **fields: Any) -> Send:
        body, headers = json.dumps(fields).encode(), {"Content-Type": "application/json"}

        async def send() -> None:
            data = io.BytesIO(body)  # is sent in pieces, so the client's loop is not held up
            async with self._server.http.post(path, data=data, headers=headers) as response:
                if response.status != status:
                    raise RuntimeError(
                        f"{path} gave {response.status}: {await response.content.read(500)!r}"
                    )
                async for _ in response.content.iter_any():
                    pass

        return send

    def _grpc(self, prompt: list[int], stream: bool, **sampling: Any) -> Send:
        request = pb.GenerateRequest(token_ids={"ids": prompt}, sampling=sampling)

        async def send() -> object:
            if stream:
                return [chunk async for chunk in self._server.grpc.GenerateStream(request)]
            return await self._server.grpc.Generate(request)

        return send


async def stall(request: web.BaseRequest) -> web.Response:
    await asyncio.sleep(STALL_SECONDS)
    return web.Response(status=504)


def _chat(content: Any) -> list[dict[str, Any]]:
    return [{"role": "user", "content": content}]


def _at_once(sends: list[Send]) -> Send:
    return lambda: asyncio.gather(*(send() for send in sends))
