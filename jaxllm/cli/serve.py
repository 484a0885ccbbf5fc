"""Serve a model over HTTP, as OpenAI's API, and over gRPC."""

import os
import re
from argparse import ArgumentParser, Namespace
from typing import NoReturn

from jaxllm.cli import flags, vllm_flags
from jaxllm.cli.parser import Parser, UsageError, explain_joined
from jaxllm.config.options import EngineOptions
from jaxllm.interrupts import ended_by_signals
from jaxllm.progress import log
from jaxllm.server.options import ServerOptions

USAGE = "[MODEL] [flags]"

SHORTHANDS = [
    flags.Flag(
        name="hf_token",
        help="The same as `HF_TOKEN`, which other users cannot see in the process list.",
        default=None,
        value="TOKEN",
        parse=lambda text: "" if text.lower() in ("none", "true") else text,
        may_be_bare=True,  # which, like `true`, asks vLLM for the saved token, our default
    ),
    flags.Flag(
        name="headless",
        value=None,
        parse=str,
        help="Serve no requests: lend this host's devices to the one with `--node-rank 0`.",
        default=False,
    ),
    flags.Flag(
        name="data_parallel_backend",
        help="`ray` is the same as `--distributed-executor-backend ray`, and `mp` changes nothing.",
        default="mp",
        value="NAME",
        parse=str,
        choices=("mp", "ray"),
        short="-dpb",
    ),
    flags.Flag(
        name="data_parallel_size_local",
        help="Must equal `--data-parallel-size`, except with Ray, which places replicas itself.",
        default=None,
        value="N",
        parse=int,
        short="-dpl",
    ),
]
_EPILOG = (
    "vLLM's other flags are accepted with a line in the log, or refused with the reason. "
    "docs/options.md lists them."
)


def add_arguments(parser: ArgumentParser) -> None:
    """Add every flag of `serve`. `plan` and `check` take them too."""
    parser.epilog = _EPILOG
    parser.add_argument("named_model", nargs="?", metavar="MODEL", help="The same as --model.")
    parser.add_argument(
        "--config",
        metavar="FILE",
        action="append",
        help="A YAML file of flags, such as `max-model-len: 8192`. The command line overrides it.",
    )
    _add_flags(parser)


def read_options(args: Namespace) -> tuple[EngineOptions, ServerOptions]:
    """Build and check the options, without reading any file but that of --config."""
    _check_no_flag_is_swallowed(args)
    if args.named_model is not None:
        if getattr(args, "model", args.named_model) != args.named_model:
            raise UsageError(
                f"Two models were given, {args.named_model!r} and --model {args.model!r}. Keep one."
            )
        args.model = args.named_model
    typed = Namespace(**vars(args))
    _fill_from_config(args)
    if "model" not in args:
        _check_model_is_not_swallowed(typed)
    vllm_flags.review(args)
    _apply_shorthands(args)
    engine_options = EngineOptions(**flags.given(args, flags.served_engine_flags()))
    options = ServerOptions(**flags.given(args, flags.server_flags()))
    _check_parsers(options)
    _review_grpc(args, options)
    _check_local_replicas(getattr(args, "data_parallel_size_local", None), engine_options)
    if options.profile_folder and engine_options.has_workers:
        raise UsageError(
            "--profiler-config cannot reach other hosts. Profile on one, without Ray or --nnodes."
        )
    if getattr(args, "headless", False) != (engine_options.node_rank > 0):
        raise UsageError(
            "Each host with a --node-rank above 0 needs --headless, and the first, which takes the "
            f"requests, must not have it. Here --node-rank is {engine_options.node_rank}."
        )
    if options.lora_modules and not engine_options.enable_lora:
        raise UsageError("--lora-modules needs --enable-lora. Add it.")
    for module in options.lora_modules:
        if module.name in (*options.served_model_name, engine_options.model):
            raise UsageError(
                f"--lora-modules gives an adapter the model's own name, {module.name!r}. "
                "Choose another."
            )
    return engine_options, options


def run(args: Namespace) -> NoReturn:
    # Being told to stop is how a server's work ends, so it is no failure.
    with ended_by_signals(on_sigterm=SystemExit):
        engine_options, options = read_options(args)
        if engine_options.node_rank:
            from jaxllm.cluster.headless import serve_headless
            from jaxllm.models.resolve import resolve

            serve_headless(resolve(engine_options))

        from jaxllm.server.lifecycle import serve

        serve(engine_options, options)


def _add_flags(parser: ArgumentParser) -> None:
    flags.add(parser, "server", flags.server_flags() + SHORTHANDS)
    flags.add(parser, "engine", flags.served_engine_flags())
    vllm_flags.add(parser)


def _fill_from_config(args: Namespace) -> None:
    if not args.config:
        return
    if len(args.config) > 1:
        raise UsageError("--config was given twice. Keep one file.")

    from jaxllm.cli.flags import config_file

    parser = Parser(prog="jaxllm serve")
    _add_flags(parser)
    for name, value in vars(config_file.read(args.config[0], parser)).items():
        vars(args).setdefault(name, value)


def _taking_several() -> list[str]:
    ours = [flag.name for flag in flags.server_flags() + flags.engine_flags() if flag.several]
    return ours + vllm_flags.taking_several()


def _check_no_flag_is_swallowed(args: Namespace) -> None:
    """Refuse a flag among a list's values: `"--api-key KEY"` would leave the server open."""
    words = [word for name in _taking_several() for word in getattr(args, name, ())]
    for word in (args.named_model, *words):
        if isinstance(word, str) and (joined := re.match(r"\s+--[\w-]+|--[\w-]+\s", word)):
            raise UsageError(f"{explain_joined(joined[0].strip())}.")


def _check_model_is_not_swallowed(args: Namespace) -> None:
    for name in _taking_several():
        if name == "lora_modules":  # whose values cannot be taken for a model
            continue
        if len(getattr(args, name, ())) > 1:
            raise UsageError(
                f"No model was given, and --{name.replace('_', '-')} takes every word up to the "
                "next flag. Put MODEL before the flags."
            )


def _check_parsers(options: ServerOptions) -> None:
    from jaxllm.frontend.harmony import PARSER_NAMES
    from jaxllm.frontend.tools import REASONING_PARSERS, TOOL_CALL_PARSERS

    calls, reasoning = PARSER_NAMES
    for flag, name, known in (
        ("--tool-call-parser", options.tool_call_parser, sorted([*TOOL_CALL_PARSERS, calls])),
        (
            "--reasoning-parser",
            options.reasoning_parser,
            sorted([*REASONING_PARSERS, reasoning]),
        ),
    ):
        if name is not None and name not in known:
            raise UsageError(f"{flag} must be one of {', '.join(known)}, not {name!r}.")


def _review_grpc(args: Namespace, options: ServerOptions) -> None:
    if not options.grpc and options.grpc_port_is_named:
        log.info("--grpc-port has no effect with --no-grpc.")
    if getattr(args, "grpc", False):
        log.warning(
            "--grpc serves jaxllm's own .proto file on --grpc-port, and --port stays HTTP's. "
            "Clients that were built from vLLM's .proto file cannot call it."
        )


def _check_local_replicas(local: int | None, options: EngineOptions) -> None:
    if local is None:
        return
    if options.distributed_executor_backend == "ray":
        log.info("--data-parallel-size-local has no effect. Ray places the replicas.")
    elif local != options.data_parallel_size:
        raise UsageError(
            f"--data-parallel-size-local is {local}, but --data-parallel-size is "
            f"{options.data_parallel_size}, and one server starts all replicas. Leave it out. For "
            "replicas on other hosts, add --distributed-executor-backend ray."
        )


def _apply_shorthands(args: Namespace) -> None:
    if getattr(args, "data_parallel_backend", None) == "ray":
        backend = vars(args).setdefault("distributed_executor_backend", "ray")
        if backend != "ray":
            raise UsageError(
                "--data-parallel-backend ray puts all of each replica on Ray, but "
                f"--distributed-executor-backend is {backend}. Leave one of them out."
            )
    if token := getattr(args, "hf_token", None):
        os.environ["HF_TOKEN"] = token  # where the hub's client looks, in the engine's process too
