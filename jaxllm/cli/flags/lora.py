"""The --lora flag of `generate` and `chat`: one adapter that answers every prompt."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from dataclasses import replace
from typing import TYPE_CHECKING

from jaxllm.cli.parser import UsageError
from jaxllm.config.options import EngineOptions
from jaxllm.types.lora import checked_source

if TYPE_CHECKING:
    from jaxllm.launch import Client
    from jaxllm.types.requests import AdapterRef


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--lora",
        metavar="PATH_OR_HUB_ID",
        help="A LoRA adapter to answer with. It implies --enable-lora, and the --max-lora-rank "
        "that the adapter needs.",
    )


def with_adapter(options: EngineOptions, args: Namespace) -> EngineOptions:
    """Download and check the adapter of --lora, and return options with room for it."""
    if args.lora is None:
        return options
    if not getattr(args, "enable_lora", True):
        raise UsageError("--lora and --no-enable-lora contradict each other. Keep one.")

    from jaxllm.checkpoints.lora.rank import needed_rank
    from jaxllm.hub.adapter_files import fetch_adapter

    given = getattr(args, "max_lora_rank", None)
    needed = needed_rank(fetch_adapter(checked_source("--lora", args.lora), options), given)
    return replace(options, enable_lora=True, max_lora_rank=given or needed)


def load(client: Client, args: Namespace) -> AdapterRef | None:
    if args.lora is None:
        return None
    return client.adapters.read(args.lora, client.adapters.fetch(args.lora))
