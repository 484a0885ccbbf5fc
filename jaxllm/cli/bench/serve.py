"""Load a running server, jaxllm's or vLLM's, and report its throughput and latencies."""

from __future__ import annotations

import asyncio
import json
import math
import os
import random
import sys
import time
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jaxllm.cli.bench import datasets, report, values
from jaxllm.cli.parser import UsageError
from jaxllm.cli.printing import report_error
from jaxllm.config.options import EngineOptions
from jaxllm.progress import bar, interruptible
from jaxllm.types.errors import ConfigError

if TYPE_CHECKING:
    import aiohttp

_COMPLETIONS, _CHAT = "/v1/completions", "/v1/chat/completions"
_ENDPOINTS = {"openai": _COMPLETIONS, "vllm": _COMPLETIONS, "openai-chat": _CHAT}
_SAMPLING = {
    **dict.fromkeys(("temperature", "top_p", "min_p"), float),
    **dict.fromkeys(("frequency_penalty", "presence_penalty", "repetition_penalty"), float),
    "top_k": int,
}


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("server", "A key is read from OPENAI_API_KEY.").add_argument
    add("--backend", choices=[*_ENDPOINTS], default="openai", help="Completions, or chat.")
    add("--base-url", metavar="URL", help="In place of --host and --port.")
    add("--host", default="127.0.0.1")
    add("--port", type=int, default=8000)
    add("--endpoint", metavar="PATH", help="By default the backend's.")
    add("--header", type=values.pair, nargs="+", default=[], metavar="NAME=VALUE")
    add("--model", help="By default the server's first.")
    add("--served-model-name", metavar="NAME", help="The name in requests, if it is another.")
    add("--tokenizer", help="By default the model's.")
    add("--tokenizer-mode", default="auto")
    add("--trust-remote-code", action="store_true", help="Has no effect.")
    add("--ready-check-timeout-sec", type=values.count, default=0, metavar="N")

    add = parser.add_argument_group("load").add_argument
    add("--request-rate", type=values.rate, default=math.inf, help="By default all at once.")
    add("--burstiness", type=values.rate, default=1.0, help="1 is Poisson; less is burstier.")
    add("--max-concurrency", type=values.positive, metavar="N")
    add("--num-warmups", type=values.count, default=0, metavar="N", help="Of the first request.")
    add("--seed", type=int, default=0)
    add("--profile", action="store_true", help="Call /start_profile and /stop_profile around it.")

    add = parser.add_argument_group("requests").add_argument
    add("--ignore-eos", action="store_true", help="Always on for the dataset random.")
    for name, kind in _SAMPLING.items():
        add("--" + name.replace("_", "-"), type=kind, metavar="X")
    add("--lora-modules", nargs="+", metavar="NAME", help="Each request names one at random.")
    add("--chat-template-kwargs", type=values.json_object, metavar="OBJECT")
    add("--extra-body", type=values.json_object, default={}, metavar="OBJECT")

    add = parser.add_argument_group("results").add_argument
    add("--percentile-metrics", type=_latencies, default="ttft,tpot,itl", help="Also e2el.")
    add("--metric-percentiles", type=values.percentiles, default="99", help="Such as 50,99.")
    add("--goodput", type=_limit, nargs="+", default=[], metavar="METRIC:MS")
    add("--save-result", action="store_true")
    add("--save-detailed", action="store_true", help="With each request's times and text.")
    add("--append-result", action="store_true", help="Add a line to the file.")
    add("--result-dir", default=".", metavar="FOLDER")
    add("--result-filename", metavar="FILE")
    add("--label", help="Begins the file's name.")
    add("--metadata", type=values.pair, nargs="+", default=[], metavar="NAME=VALUE")
    add("--disable-tqdm", action="store_true")
    datasets.add_arguments(parser)


def run(args: Namespace) -> int:
    args.ignore_eos |= datasets.name_of(args) == "random"
    args.endpoint = args.endpoint or _ENDPOINTS[args.backend]
    if args.endpoint.endswith("chat/completions") != (args.backend == "openai-chat"):
        raise UsageError(f"--backend openai-chat and --endpoint {_CHAT} go together.")
    host = f"[{args.host}]" if ":" in args.host else args.host
    args.base_url = (args.base_url or f"http://{host}:{args.port}").rstrip("/")
    if args.save_result or args.append_result:
        Path(args.result_dir).mkdir(parents=True, exist_ok=True)
    timings, duration = asyncio.run(_measure(args))
    chosen = args.percentile_metrics, args.metric_percentiles, dict(args.goodput)
    results = report.summary(timings, duration, *chosen)
    print(*report.lines(results), sep="\n")
    if args.save_result or args.append_result:
        _save(args, results | (report.details(timings) if args.save_detailed else {}))
    if errors := [each.error for each in timings if each.error]:
        report_error(f"{len(errors)} requests failed. The first: {errors[0][:1000]!r}")
    return int(bool(errors))


async def _measure(args: Namespace) -> tuple[list[report.Timing], float]:
    import aiohttp

    from jaxllm.cli.bench.load import arrivals, send_all

    key = os.environ.get("OPENAI_API_KEY")
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(sock_connect=60),
        headers=({"Authorization": f"Bearer {key}"} if key else {}) | dict(args.header),
        read_bufsize=2**20,  # which bounds an event's length
    ) as session:
        served = await _served_model(session, args)
        if args.model is None:
            args.model = served.get("root") or served["id"]
            args.served_model_name = args.served_model_name or served["id"]
        bodies, url = _bodies(args), args.base_url + args.endpoint
        warmups = bodies[:1] * args.num_warmups
        await send_all(session, url, warmups, [0] * len(warmups), args.max_concurrency)
        if args.profile:
            await _ask(session, "POST", f"{args.base_url}/start_profile")
        times = arrivals(len(bodies), args.request_rate, args.burstiness, args.seed)
        hidden = args.disable_tqdm or not sys.stderr.isatty()
        with interruptible(), bar("Requests", len(bodies), leave=False, disable=hidden) as shown:
            start = time.perf_counter()
            timings = await send_all(
                session, url, bodies, times, args.max_concurrency, shown.update
            )
            duration = time.perf_counter() - start
        if args.profile:
            await _ask(session, "POST", f"{args.base_url}/stop_profile")
    return timings, duration


async def _served_model(session: aiohttp.ClientSession, args: Namespace) -> dict[str, Any]:
    """Wait for the server, and return its first model."""
    url, deadline = f"{args.base_url}/v1/models", time.monotonic() + args.ready_check_timeout_sec
    while True:
        try:
            return json.loads(await _ask(session, "GET", url))["data"][0]
        except ConfigError:
            if time.monotonic() >= deadline:
                raise
        except (ValueError, LookupError, TypeError):
            raise ConfigError(f"{url} lists no model. Check --base-url, without /v1.") from None
        await asyncio.sleep(1)


async def _ask(session: aiohttp.ClientSession, method: str, url: str) -> str:
    import aiohttp

    try:
        async with session.request(method, url) as response:
            text = await response.text(errors="replace")
    except aiohttp.ClientError as error:
        raise ConfigError(
            f"Cannot reach {url}: {error}. Start the server, or give --ready-check-timeout-sec."
        ) from None
    if not response.ok:
        raise ConfigError(f"{url} answers {response.status}: {text[:1000]!r}")
    return text


def _bodies(args: Namespace) -> list[dict[str, Any]]:
    from jaxllm.frontend.tokenizer import Tokenizer

    options = EngineOptions(model=args.tokenizer or args.model, tokenizer_mode=args.tokenizer_mode)
    shared = {name: getattr(args, name) for name in (*_SAMPLING, "chat_template_kwargs")}
    shared = {name: value for name, value in shared.items() if value is not None}
    shared |= {"stream": True, "stream_options": {"include_usage": True}}
    shared |= {"ignore_eos": args.ignore_eos} | args.extra_body
    names, rng = (
        args.lora_modules or [args.served_model_name or args.model],
        random.Random(args.seed),
    )
    bodies = []
    for prompt, output_len in datasets.samples(args, Tokenizer(options).public, args.seed):
        given: dict[str, Any] = {"prompt": prompt}
        if args.backend == "openai-chat":
            given = {"messages": [{"role": "user", "content": prompt}]}
        bodies.append({"model": rng.choice(names), "max_tokens": output_len} | given | shared)
    return bodies


def _save(args: Namespace, results: dict[str, Any]) -> None:
    date = time.strftime("%Y%m%d-%H%M%S")
    setup = {
        "date": date,
        "backend": args.backend,
        "label": args.label,
        "model_id": args.model,
        "tokenizer_id": args.tokenizer or args.model,
        "num_prompts": args.num_prompts,
        "request_rate": "inf" if math.isinf(args.request_rate) else args.request_rate,
        "burstiness": "inf" if math.isinf(args.burstiness) else args.burstiness,
        "max_concurrency": args.max_concurrency,
    }
    limit = f"-concurrency{args.max_concurrency}" if args.max_concurrency else ""
    name = f"{args.label or args.backend}-{args.request_rate}qps{limit}-{Path(args.model).name}"
    path = Path(args.result_dir, args.result_filename or f"{name}-{date}.json")
    with path.open("a" if args.append_result else "w") as file:
        print(json.dumps(setup | dict(args.metadata) | results), file=file)


def _latencies(text: str) -> list[str]:
    if not set(names := text.split(",")) <= set(report.LATENCIES):
        raise ArgumentTypeError(f"{text!r} is not a list of {', '.join(report.LATENCIES)}")
    return names


def _limit(text: str) -> tuple[str, float]:
    name, _, milliseconds = text.partition(":")
    if name not in ("ttft", "tpot", "e2el"):
        raise ArgumentTypeError(f"{text!r} is not ttft:MS, tpot:MS or e2el:MS")
    return name, values.rate(milliseconds)
