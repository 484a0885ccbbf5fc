"""Shows what one large request costs the others: the longest gap in a running stream, and memory.

Without a model it serves a tiny one that takes images.
"""

import argparse
import asyncio
import base64
import io
import json
import tempfile
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import psutil
from aiohttp import web
from PIL import Image
from transformers import AutoTokenizer

from benchmarks.large_requests import CHAT, LargeRequests, Send, stall
from benchmarks.server import Server, serving
from benchmarks.tokenizer import write_tokenizer
from jaxllm.config.options import EngineOptions
from jaxllm.models.resolve import resolve

WORDS = 1024  # in the tiny model's vocabulary, before the marks of an image
IMAGE_MARKS = ["<start_of_image>", "<end_of_image>", "<image_soft_token>"]
_LAYER = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 1}
TINY_CONFIG = {
    "model_type": "gemma3",
    "text_config": _LAYER
    | {"num_hidden_layers": 1, "num_key_value_heads": 1, "head_dim": 16}
    | {"layer_types": ["full_attention"], "max_position_embeddings": 65536}
    | {"vocab_size": WORDS + len(IMAGE_MARKS)},
    "vision_config": _LAYER | {"num_hidden_layers": 1, "image_size": 8, "patch_size": 2},
    "mm_tokens_per_image": 4,
    "boi_token_index": WORDS,
    "eoi_token_index": WORDS + 1,
    "image_token_index": WORDS + 2,
}
SETTINGS = {"max_num_seqs": 256, "max_num_batched_tokens": 8192}
TINY_SETTINGS = {"max_num_batched_tokens": 1024, "num_gpu_blocks_override": 16384}
ORDINARY_RUNS = 5
SMALL_REQUEST_AFTER_SECONDS = 0.2
SAMPLE_SECONDS = 0.01


class Cost(NamedTuple):
    gap: float  # the longest between two chunks of the running stream, in seconds
    small_request: float  # how long one took that came just after the large one
    seconds: float  # that the large one took
    growth: list[int]  # at its peak, of the server's resident bytes and of the engine's


async def cost_of(server: Server, large: Send, small: Send) -> Cost:
    processes = [server.process, *server.process.children()[:1]]
    sizes = [_resident(processes)]

    async def sample_memory() -> None:
        while True:
            await asyncio.sleep(SAMPLE_SECONDS)
            sizes.append(_resident(processes))

    async with _gaps_in_a_stream(server) as gaps, asyncio.TaskGroup() as tasks:
        sampling = tasks.create_task(sample_memory())
        seconds = await asyncio.gather(_timed(large), _timed(small, SMALL_REQUEST_AFTER_SECONDS))
        sampling.cancel()
    growth = [max(column) - column[0] for column in zip(*sizes, strict=True)]
    return Cost(max(gaps), seconds[1], seconds[0], growth)


def _resident(processes: list[psutil.Process]) -> list[int]:
    return [each.memory_info().rss for each in processes]


async def _timed(send: Send, delay: float = 0) -> float:
    await asyncio.sleep(delay)
    start = time.perf_counter()
    await send()
    return time.perf_counter() - start


@asynccontextmanager
async def _gaps_in_a_stream(server: Server) -> AsyncIterator[list[float]]:
    """The stream has begun before the block, and sends a chunk after it."""
    gaps: list[float] = []
    has_read = asyncio.Event()

    async def read() -> None:
        last = None
        while True:  # a quick model may reach the end of its context
            body = {"messages": [{"role": "user", "content": "Go"}], "stream": True}
            body |= {"ignore_eos": True, "return_token_ids": True}  # a chunk for every token
            async with server.http.post(CHAT, json=body, raise_for_status=True) as response:
                async for _ in response.content.iter_any():
                    now = time.perf_counter()
                    gaps.append(now - (last or now))
                    last = now
                    has_read.set()

    async with asyncio.TaskGroup() as tasks:
        reading = tasks.create_task(read())
        await has_read.wait()
        yield gaps
        has_read.clear()
        await has_read.wait()
        reading.cancel()


@asynccontextmanager
async def _stalling_host() -> AsyncIterator[str]:
    runner = web.ServerRunner(web.Server(stall))
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        yield f"http://127.0.0.1:{runner.addresses[0][1]}/image.png"
    finally:
        await runner.cleanup()


def _inline_image() -> str:
    Image.new("RGB", (8, 8)).save(file := io.BytesIO(), "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


def write_tiny_model(folder: Path) -> Path:
    tokenizer = AutoTokenizer.from_pretrained(write_tokenizer(folder, WORDS))
    tokenizer.add_tokens(IMAGE_MARKS, special_tokens=True)
    tokenizer.save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(TINY_CONFIG))
    return folder


async def measure(model: Path, settings: dict[str, Any], root: Path, shrink: int = 1) -> None:
    length = settings.get("max_model_len")
    config = resolve(EngineOptions(model=str(model), load_format="dummy", max_model_len=length))
    has_tokenizer, vocab_size = (model / "tokenizer.json").is_file(), config.model.vocab_size
    settings = settings | {"allowed_media_domains": ["127.0.0.1"]}
    if not has_tokenizer:
        settings["tokenizer"] = str(write_tokenizer(root / "tokenizer", vocab_size))
    (root / "flags.yaml").write_text(json.dumps(settings))
    flags, environment = [f"--config={root / 'flags.yaml'}"], {"no_proxy": "127.0.0.1"}
    async with serving(model, flags, root / "log", environment) as server, _stalling_host() as url:
        requests = LargeRequests(server, vocab_size, config.max_model_len, shrink)
        small = requests.small(None)
        chunk = settings["max_num_batched_tokens"] - 1  # the stream has a token in each step too
        runs = [
            await cost_of(server, requests.ordinary(chunk), small) for _ in range(ORDINARY_RUNS)
        ]
        ordinary = median(each.gap for each in runs)

        def show(name: str, cost: Cost) -> None:
            cells = [f"{1e3 * cost.gap:,.0f}", f"{cost.gap / ordinary:.1f}x"]
            cells += [f"{1e3 * cost.small_request:,.0f}", f"{cost.seconds:.1f}"]
            print(
                "|",
                " | ".join([name, *cells, *(f"{each >> 20:,}" for each in cost.growth)]),
                "|",
                flush=True,
            )

        print(
            "| Request | Longest gap, ms | Of the ordinary | A small request, ms | Its own time, s "
            "| Server grows, MiB | Engine grows, MiB |\n| --- " + "| --: " * 6 + "|"
        )
        show(f"Ordinary: one chunk of {chunk:,} ids", next(r for r in runs if r.gap == ordinary))
        for name, large in requests.of_text():
            show(name, await cost_of(server, large, small))
        if config.images and has_tokenizer:  # a made-up one has no marks for images
            for name, large in requests.of_images(url):
                show(name, await cost_of(server, large, requests.small(_inline_image())))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.stalls", description=__doc__)
    parser.add_argument("model", nargs="?", type=Path, help="a folder with a config.json")
    parser.add_argument("--engine", default="{}", help="more arguments of the engine, as JSON")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as root:
        model, settings = args.model, SETTINGS
        if model is None:
            model, settings = write_tiny_model(Path(root, "model")), SETTINGS | TINY_SETTINGS
        asyncio.run(measure(model, settings | json.loads(args.engine), Path(root)))


if __name__ == "__main__":
    main()
