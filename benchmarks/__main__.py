"""Measure jaxllm with random weights, then vLLM, and print both beside the hardware's floor."""

import argparse
import json
import os
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.figures import ROWS, Row
from benchmarks.workloads import CASES, WORKLOADS
from jaxllm.config.engine import resolve
from jaxllm.config.options import EngineOptions

type Results = dict[tuple[str, str], dict[str, Any]]  # by engine and case

_CACHE_VARIABLES = ("JAXLLM_CACHE_DIR", "VLLM_CACHE_ROOT")


def run(command: list[str], caches: str) -> Results:
    """The JSON lines that a command prints. They are echoed, so that a later failure loses none."""
    results, environment = {}, os.environ | dict.fromkeys(_CACHE_VARIABLES, caches)
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as process:
        for line in process.stdout or ():
            print(line, end="", file=sys.stderr)
            if line.startswith('{"engine"'):
                record = json.loads(line)
                results[record["engine"].split()[0], record["case"]] = record
    if process.returncode:
        sys.exit(f"{shlex.join(command)} ended with status {process.returncode}")
    return results


def measure(command: Callable[[list[str]], list[str]], groups: list[list[str]]) -> Results:
    """Each group of cases in a process of its own. The first finds an empty compile cache."""
    results: Results = {}
    with tempfile.TemporaryDirectory() as caches:
        for group in filter(None, groups):
            found = run(command(["startup"] if group == ["restart"] else group), caches)
            for (engine, case), record in found.items():
                if case == "run" and (earlier := results.get((engine, case))):
                    earlier["compiled"] += record["compiled"]
                    continue  # the first process measured the rates of most floors
                again = case == "startup" and group == ["restart"]
                results[engine, "restart" if again else case] = record
    return results


def table_row(row: Row, results: Results) -> str:
    ours, peer, floor = (
        results.get((engine, row.case), {}).get(row.key) for engine in ("jaxllm", "vllm", "floor")
    )

    def number(value: float | None) -> str:
        return "-" if value is None else f"{value:,.{0 if value >= 1000 else 2}f}"

    ratio = "-" if peer is None else f"{ours / peer if row.is_rate else peer / ours:.2f}x"
    cells = [f"{row.case}: {row.unit}", number(ours), number(peer), ratio, number(floor)]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__)
    parser.add_argument("model", type=Path, help="a folder with a config.json")
    parser.add_argument("cases", nargs="*", metavar="case", help=f"of {', '.join(CASES)} (all)")
    parser.add_argument("--engine", default="{}", help="more arguments of both LLMs, as JSON")
    parser.add_argument("--ours", default="{}", help="the same for jaxllm alone")
    parser.add_argument(
        "--peer",
        metavar="COMMAND",
        help="runs vLLM when given `MODEL CASE... --engine JSON`; see docs/benchmarks.md",
    )
    args = parser.parse_args()
    if not (args.model / "config.json").is_file():
        parser.error(f"there is no config.json in {args.model}")
    if unknown := set(args.cases) - set(CASES):
        parser.error(f"unknown case {min(unknown)!r}; choose from {', '.join(CASES)}")
    has_experts = resolve(EngineOptions(model=str(args.model))).model.moe is not None
    if has_experts and "lora" in args.cases:
        parser.error("the adapters of the lora case are for a model without experts")
    possible = [case for case in CASES if not (has_experts and case == "lora")]
    chosen = [*(args.cases or possible), *["startup"] * ("restart" in args.cases)]
    cases = [case for case in CASES if case in chosen]
    first = [case for case in cases if case in WORKLOADS]
    lora, restart = ([case] * (case in cases) for case in ("lora", "restart"))

    model, ours = str(args.model), json.dumps(json.loads(args.engine) | json.loads(args.ours))
    own = [sys.executable, "-m", "benchmarks.measure", model, ours]
    results = measure(lambda group: [*own, *group], [first, lora, restart])
    if args.peer:
        peer, engine = [*shlex.split(args.peer), model], ["--engine", args.engine]
        results |= measure(lambda group: [*peer, *group, *engine], [first + lora, restart])

    facts = results["jaxllm", "run"]
    print(
        f"{args.model.resolve().name} on {facts['device']}, which read "
        f"{facts['bytes_per_s'] / 1e12:.2f} TB/s and multiplied at "
        f"{facts['flops_per_s'] / 1e12:.1f} TFLOP/s. "
        f"Programs compiled after the start: {facts['compiled']}."
        + ("" if args.peer else " vLLM was not run: give --peer.")
    )
    print("\n| Case | jaxllm | vLLM | Speed ratio | Floor |\n| --- | --: | --: | --: | --: |")
    for row in ROWS:
        if row.case in cases:
            print(table_row(row, results))


main()
