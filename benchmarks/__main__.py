"""Measure jaxllm with random weights, beside vLLM or another checkout, and the hardware's floor."""

import argparse
import json
import os
import shutil
import signal
import sys
import tempfile
from collections.abc import Iterator
from contextlib import closing
from itertools import product
from pathlib import Path
from typing import Any

from benchmarks import conversations, drafts, embeddings, processes
from benchmarks.adapters import write_adapter
from benchmarks.measure import IMAGE, STARTS, Job
from benchmarks.processes import Side
from benchmarks.real_work import LONG_MODEL_LEN, REAL_WORK
from benchmarks.table import Record, tables
from benchmarks.tokenizer import write_tokenizer
from benchmarks.workloads import ADAPTERS, CONFIG_ONLY, LORA_SETTINGS, SETTINGS, WORKLOADS, shrunk
from jaxllm.config.engine import EngineConfig
from jaxllm.config.layers import PagedKV
from jaxllm.config.options import EngineOptions
from jaxllm.models.resolve import resolve

SUITES = {"basic": [*WORKLOADS, "restart", "lora"], "real": ["coldstart", *REAL_WORK]}
GROUPS = [list(WORKLOADS), ["restart"], ["lora"], SUITES["real"]]  # each shares an engine
ALONE = [*conversations.CASES, embeddings.CASE, IMAGE]
GROUPS += [*([case] for case in ALONE), list(drafts.CASES)]
APART = [*ALONE, *drafts.CASES]  # only if named, and with no floor
CASES = [case for group in GROUPS for case in group]


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__)
    add = parser.add_argument
    add("model", type=Path, help="a folder with a config.json")
    suites = "; ".join(f"{name} is {', '.join(cases)}" for name, cases in SUITES.items())
    apart = f". Only if named: {', '.join(APART)}"
    add("cases", nargs="*", metavar="case", help=f"a case or a suite (both): {suites}{apart}")
    add("--engine", type=json.loads, default={}, metavar="JSON", help="more arguments of each LLM")
    add("--ours", type=json.loads, default={}, metavar="JSON", help="the same, not for the peers")
    add("--theirs", type=json.loads, default={}, metavar="JSON", help="the same, for vLLM alone")
    add("--vllm", metavar="PYTHON", help="also run the vLLM that this interpreter has")
    add("--vllm-path", metavar="PATH", help="PYTHONPATH for vLLM's process")
    add("--checkout", type=Path, metavar="DIR", help="also run this other checkout of jaxllm")
    add("--peer-only", action="store_true", help="leave out this checkout")
    add("--repeats", type=int, default=1, metavar="N", help="take the median of N starts")
    add("--tokenizer", type=Path, metavar="DIR", help="for the json case (a made-up one)")
    add("--head", type=Path, metavar="DIR", help="EAGLE-3's config, for the draft cases (else MTP)")
    add("--shrink", type=int, default=1, metavar="N", help="divide lengths by N, for a smoke test")
    return parser


def mistakes(args: argparse.Namespace) -> Iterator[str]:
    if not (args.model / "config.json").is_file():
        yield f"there is no config.json in {args.model}"
    for case in set(args.cases) - {*CASES, *SUITES}:
        yield f"unknown case {case!r}; choose from {', '.join([*SUITES, *CASES])}"
    if not all(isinstance(each, dict) for each in (args.engine, args.ours, args.theirs)):
        yield "--engine, --ours and --theirs take a JSON object"
    if args.theirs and not args.vllm:
        yield "--theirs needs --vllm, which names the interpreter"
    if args.vllm and not shutil.which(args.vllm):
        yield f"--vllm names a Python interpreter, and there is none at {args.vllm}"
    if args.vllm_path and not args.vllm:
        yield "--vllm-path needs --vllm, which names the interpreter"
    if args.checkout and not (args.checkout / "jaxllm/__init__.py").is_file():
        yield f"there is no jaxllm package in {args.checkout}"
    if args.peer_only and not (args.vllm or args.checkout):
        yield "--peer-only needs --vllm or --checkout"
    if args.tokenizer and not args.tokenizer.is_dir():
        yield f"--tokenizer names a folder, and there is none at {args.tokenizer}"
    if args.head and not (args.head / "config.json").is_file():
        yield f"there is no config.json in {args.head}"
    if args.head and not set(args.cases) & set(drafts.CASES):
        yield f"--head is for the cases {', '.join(drafts.CASES)}"
    if min(args.repeats, args.shrink) < 1:
        yield "--repeats and --shrink must be at least 1"


def impossible_cases(config: EngineConfig, shrink: int) -> dict[str, str]:
    """Returns the cases that this model cannot run, each with the reason."""
    if config.pooling is not None:
        others = (case for case in CASES if case != embeddings.CASE)
        return dict.fromkeys(
            others, f"this model does not generate; name the case {embeddings.CASE}"
        )
    reasons = {}
    if config.model.moe:
        reasons["lora"] = "the adapters of the lora case are for a model without experts"
    elif len({(*block.projections(1),) for block in config.model.layers}) > 1:
        reasons["lora"] = "the adapters of the lora case are for a model whose blocks are alike"
    if config.max_model_len < (length := shrunk(LONG_MODEL_LEN, shrink)):
        reasons["long"] = f"the long case needs a model of {length:,} positions"
    if config.max_model_len <= (length := conversations.longest(shrink)):
        reason = f"the conversations need a model of over {length:,} positions"
        reasons |= dict.fromkeys(conversations.CASES, reason)
    if config.images is None:
        reasons[IMAGE] = "the image case needs a config with a vision tower"
    return reasons


def sides(args: argparse.Namespace, scratch: Path) -> list[Side]:
    own = str(processes.link_benchmarks(scratch))
    inherited = list(filter(None, [os.environ.get("PYTHONPATH")]))

    def checkout(name: str, root: Path, settings: dict[str, Any]) -> Side:
        path = [own, str(root.resolve()), *inherited]
        return Side(name, "jaxllm", sys.executable, path, settings)

    found = [] if args.peer_only else [checkout("jaxllm", Path(__file__).parents[1], args.ours)]
    if args.checkout:
        found.append(checkout("checkout", args.checkout, {}))
    if args.vllm:
        path = [own, *filter(None, [args.vllm_path])]
        found.append(Side("vllm", "vllm", args.vllm, path, args.theirs))
    return found


def group_job(args: argparse.Namespace, config: EngineConfig, cases: list[str], root: Path) -> Job:
    """Returns the job that every side runs, and writes its files under `root`."""
    model, adapters = config.model, []
    settings: dict[str, Any] = {"model": str(args.model)} | CONFIG_ONLY | SETTINGS
    if cases[0] in SUITES["real"]:
        del settings["enable_prefix_caching"]
    length = LONG_MODEL_LEN if "long" in cases else settings["max_model_len"]
    settings["max_model_len"] = shrunk(length, args.shrink)
    if cases[0] in conversations.CASES:
        states = [mixer.state for block in model.layers if (mixer := block.mixer)]
        values = sum(2 * s.num_heads * s.head_dim for s in states if isinstance(s, PagedKV))
        size = 4 if args.shrink > 1 else 2  # a smoke test may run on a CPU, in float32
        settings |= conversations.settings(cases[0], values * size, args.shrink)
    if embeddings.CASE in cases:
        settings |= embeddings.settings(config.max_model_len, args.shrink)
    if cases[0] in drafts.CASES:
        settings |= drafts.settings(args.head)
    if "lora" in cases:
        settings |= LORA_SETTINGS
        adapters = [write_adapter(root, n, model).lora_path for n in range(1, ADAPTERS + 1)]
    if "json" in cases or embeddings.CASE in cases:  # vLLM does not pool without a tokenizer
        tokenizer = args.tokenizer or write_tokenizer(root / "tokenizer", model.vocab_size)
        settings |= {"skip_tokenizer_init": False, "tokenizer": str(tokenizer)}
    return Job("", settings | args.engine, cases, model.vocab_size, adapters, args.shrink)


def launches(
    args: argparse.Namespace, config: EngineConfig, cases: set[str], scratch: Path
) -> Iterator[tuple[Side, Job, Path | None]]:
    """Yields each process to run, with its compile cache. None is the user's own.

    The sides take turns, so that they meet the same machine and an unfinished run has ratios.
    """
    groups = filter(None, ([case for case in group if case in cases] for group in GROUPS))
    jobs = [group_job(args, config, group, scratch) for group in groups]
    every_side = sides(args, scratch)
    for repeat, job, side in product(range(args.repeats), jobs, every_side):
        if job.cases == [IMAGE] and side.engine != "jaxllm":  # vLLM needs the real processor
            continue
        start = job.cases[0].replace("restart", "startup")  # which finds what that one left
        cache = scratch / f"{side.name}-{start}-{repeat}" if start in STARTS else None
        yield side, job._replace(engine=side.engine, settings=job.settings | side.settings), cache
    has_floor = [case for case in CASES if case in cases - {*STARTS, "capacity", *APART}]
    if has_floor and not args.peer_only:
        side = every_side[0]._replace(name="floor", module="benchmarks.floor")
        job = next(job for job in reversed(jobs) if job.cases[0] not in APART)
        yield side, job._replace(cases=has_floor, settings=job.settings | side.settings), None


def main() -> None:
    command_line = parser()
    args = command_line.parse_intermixed_args()
    for mistake in mistakes(args):
        command_line.error(mistake)
    config = resolve(EngineOptions(model=str(args.model), load_format="dummy"))
    cases = {case for name in args.cases or SUITES for case in SUITES.get(name, [name])}
    for case, reason in impossible_cases(config, args.shrink).items():
        if case in args.cases:
            command_line.error(reason)
        cases.discard(case)
    if not cases:
        cases.add(embeddings.CASE)
    if "restart" in cases:
        cases.add("startup")

    options = {name: getattr(args, name) for name in ("engine", "ours", "theirs")}
    options["shrink"] = args.shrink > 1 and args.shrink
    label = {"model": args.model.resolve().name, "options": {k: v for k, v in options.items() if v}}
    records: list[Record] = []
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("Stopped before the end."))
    try:
        with tempfile.TemporaryDirectory() as scratch:
            for side, job, cache in launches(args, config, cases, Path(scratch)):
                with closing(processes.run(side, job, cache)) as found:
                    for figure in found:
                        records.append({"engine": side.name} | label | figure)
                        print(json.dumps(records[-1]), file=sys.stderr, flush=True)
    finally:
        print(tables(records), flush=True)
    sys.exit(any("error" in record for record in records))


if __name__ == "__main__":
    main()
