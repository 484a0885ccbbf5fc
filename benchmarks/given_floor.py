"""Prints a model's floors from a GPU's rates, with no GPU, as lines for `benchmarks.table`."""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path

from benchmarks.floor import Ceilings, floors
from benchmarks.real_work import REAL_WORK
from benchmarks.workloads import CONFIG_ONLY, WORKLOADS
from jaxllm.config.gpus import GPUS
from jaxllm.config.options import EngineOptions
from jaxllm.models.resolve import resolve
from jaxllm.runtime.devices.absent import abstract_layout, target_of

CASES = [case for case in (*WORKLOADS, *REAL_WORK) if case not in ("startup", "capacity")]


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.given_floor", description=__doc__)
    add = parser.add_argument
    add("model", type=Path, help="a folder with a config.json")
    add("cases", nargs="+", choices=CASES, metavar="case", help=", ".join(CASES))
    add("--bytes-per-s", type=float, required=True)
    add("--flops-per-s", type=float, required=True)
    add("--gpu", choices=GPUS, default="h100", metavar="NAME", help="as in `jaxllm plan` (h100)")
    add("--engine", type=json.loads, default={}, metavar="JSON", help="more arguments of LLM")
    args = parser.parse_args(arguments)
    config = resolve(EngineOptions.from_arguments(model=args.model, **CONFIG_ONLY | args.engine))
    layout = abstract_layout(config, target_of(GPUS[args.gpu]))
    options = {"engine": args.engine} if args.engine else {}
    label = {"engine": "floor", "model": args.model.resolve().name, "options": options}
    for case in args.cases:
        found = floors(case, layout, Ceilings(args.bytes_per_s, args.flops_per_s))
        print(json.dumps(label | {"case": case} | found), flush=True)


if __name__ == "__main__":
    main()
