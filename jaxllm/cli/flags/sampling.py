"""The sampling settings of `generate` and `chat`."""

from __future__ import annotations

import secrets
from argparse import ArgumentParser, Namespace
from collections.abc import Collection
from typing import TYPE_CHECKING, Any

from jaxllm.cli import flags
from jaxllm.cli.parser import UsageError
from jaxllm.types.errors import RequestError
from jaxllm.types.sampling import SamplingParams

if TYPE_CHECKING:
    from jaxllm.frontend import Frontend


def add_arguments(parser: ArgumentParser, *, without: Collection[str] = ()) -> None:
    note = (
        "The model's generation_config.json overrides these defaults, but for --max-tokens. "
        "--seed makes the answers repeatable."
    )
    offered = [flag for flag in flags.sampling_flags() if flag.name not in without]
    flags.add(parser, "sampling", offered, note)


def check(args: Namespace) -> None:
    try:
        SamplingParams(**settings(args))
    except RequestError as error:
        raise UsageError(str(error)) from None


def params(frontend: Frontend, args: Namespace, /, **overrides: Any) -> SamplingParams:
    result = frontend.default_sampling_params(**settings(args) | overrides)
    result.max_tokens = frontend.config.capped(result.max_tokens)
    return result


def settings(args: Namespace) -> dict[str, Any]:
    """Return one request's settings. With no --seed, it gets a random one, so that runs differ."""
    seed = args.seed if "seed" in args else secrets.randbits(63)
    return {"max_tokens": None, "seed": seed} | flags.given(args, flags.sampling_flags())
