"""The `jaxllm` command. Commands import the engine only when they run, so that help is instant."""

import os
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import jaxllm
from jaxllm.cli import bench, chat, check, convert, generate, plan, run_batch, serve
from jaxllm.cli.parser import Parser, UsageError
from jaxllm.cli.printing import report_error
from jaxllm.interrupts import ended_by_signals
from jaxllm.progress import show_log
from jaxllm.types.errors import JaxllmError

_COMMANDS = {
    "generate": generate,
    "chat": chat,
    "serve": serve,
    "run-batch": run_batch,
    "bench": bench,
    "plan": plan,
    "check": check,
    "convert": convert,
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    try:
        with ended_by_signals(), _flushing():
            args = build_parser().parse_args(argv)
            show_log()
            return int(_COMMANDS[args.command].run(args))
    except JaxllmError as error:
        report_error(str(error))
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        _discard_output()
        return 128 + signal.SIGPIPE
    except OSError as error:  # such as a full disk under standard output
        _discard_output()
        report_error(str(error))
        return 1


def build_parser() -> Parser:
    parser = Parser(prog="jaxllm", description=jaxllm.__doc__)
    parser.add_argument("--version", action="version", version=f"jaxllm {jaxllm.__version__}")
    commands = parser.add_subparsers(dest="command", title="commands", required=True)
    for name, command in _COMMANDS.items():
        summary = command.__doc__
        usage = f"jaxllm {name} {command.USAGE}"
        command.add_arguments(
            commands.add_parser(
                name, prog=f"jaxllm {name}", usage=usage, help=summary, description=summary
            )
        )
    return parser


@contextmanager
def _flushing() -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        try:
            sys.stdout.flush()
        except BrokenPipeError:  # Ctrl-C ends a pipeline's reader too
            _discard_output()
        raise
    finally:
        sys.stdout.flush()


def _discard_output() -> None:
    """Keep Python from failing again when it flushes standard output at exit."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
