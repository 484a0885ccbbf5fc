"""Measure speed, with the flags and results of `vllm bench`."""

from argparse import ArgumentParser, Namespace

from jaxllm.cli.bench import latency, serve, throughput

USAGE = "{serve,latency,throughput} [flags]"

_BENCHMARKS = {"serve": serve, "latency": latency, "throughput": throughput}


def add_arguments(parser: ArgumentParser) -> None:
    commands = parser.add_subparsers(dest="benchmark", title="benchmarks", required=True)
    for name, benchmark in _BENCHMARKS.items():
        prog, summary = f"jaxllm bench {name}", benchmark.__doc__
        benchmark.add_arguments(
            commands.add_parser(
                name, prog=prog, usage=f"{prog} [flags]", help=summary, description=summary
            )
        )


def run(args: Namespace) -> int:
    return int(_BENCHMARKS[args.benchmark].run(args))
