"""Write a model as a self-contained Orbax checkpoint, with no GPU."""

import os
from argparse import ArgumentParser, Namespace
from dataclasses import replace

from tqdm import tqdm

from jaxllm.cli import flags
from jaxllm.cli.printing import report
from jaxllm.interrupts import deferred_interrupt, ended_by_signals

USAGE = "MODEL OUT [--quantization fp8] [flags]"

_SOURCE_FLAGS = (
    *("revision", "download_dir", "hf_overrides"),
    *("tokenizer", "tokenizer_revision", "skip_tokenizer_init"),
)
_QUANTIZATION = (
    "`fp8` stores an unquantized model in FP8, and `int8_per_channel_weight_only` its routed "
    "experts in INT8. A quantized one keeps its format."
)


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="A Hugging Face model id, or a folder.")
    parser.add_argument("out", metavar="OUT", help="The folder to make. It is never overwritten.")
    engine = {flag.name: flag for flag in flags.engine_flags()}
    flags.add(parser, "weights", [replace(engine["quantization"], help=_QUANTIZATION)])
    flags.add(parser, "source", [engine[name] for name in _SOURCE_FLAGS])


def run(args: Namespace) -> int:
    options = flags.engine_options(args)
    os.environ["JAX_PLATFORMS"] = "cpu"  # or JAX would take most of any GPU's memory

    with deferred_interrupt():
        from jaxllm.checkpoints.convert import convert

    # A scheduler's SIGTERM then deletes the unfinished files, as Ctrl-C does.
    with ended_by_signals(on_sigterm=KeyboardInterrupt):
        size = convert(options, args.out)
    report(f"Wrote {args.out} ({tqdm.format_sizeof(size, 'B')}). Pass it as the model.")
    return 0
