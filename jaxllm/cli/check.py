"""Compare what a `serve` command computes with a plain reference, layer by layer."""

from __future__ import annotations

import json
import math
import textwrap
from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING, Any

from jaxllm.cli import flags, serve
from jaxllm.cli.parser import UsageError
from jaxllm.cli.printing import write
from jaxllm.types.errors import JaxllmError

if TYPE_CHECKING:
    from jaxllm.verify import Outcome, Verdict

USAGE = "[MODEL] [--json] [--prompt-length N] [the flags of serve]"

DEPARTS = 3  # the exit status: 1 is a deployment that did not start, and 2 a wrong command
# A flag that is not listed is reported as not checked, so that a new one is never passed over.
_CHECKED = frozenset(
    {
        *("model", "revision", "download_dir", "load_format", "seed", "hf_overrides"),
        *("dtype", "quantization", "kv_cache_dtype", "enforce_eager", "skip_tokenizer_init"),
        *("max_model_len", "max_num_seqs", "max_num_batched_tokens", "enable_prefix_caching"),
        *("gpu_memory_utilization", "block_size", "num_gpu_blocks_override"),
        *("tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size"),
        *("nnodes", "node_rank", "master_addr", "master_port"),
        *("enable_expert_parallel", "distributed_executor_backend", "limit_mm_per_prompt"),
        *("language_model_only", "runner", "convert", "pooler_config"),
        *("enable_lora", "max_loras", "max_lora_rank", "max_cpu_loras", "fully_sharded_loras"),
        *("lora_modules", "lora_target_modules", "batch_invariant", "packed_weights"),
        "trust_remote_code",  # with no effect
    }
)
_NAMES = {
    "embedding": "the embedding",
    "tower": "the vision tower",
    "head": "the head",
    "serving": "the serving path",
}


def add_arguments(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("check")
    group.add_argument("--json", action="store_true", help="Print one JSON object.")
    group.add_argument(
        "--prompt-length",
        type=int,
        metavar="N",
        help="The tokens of the longest prompt: 96 unless given. More reach more experts, and "
        "beyond a local layer's window.",
    )
    serve.add_arguments(parser)


def run(args: Namespace) -> int:
    try:
        options, server_options = serve.read_options(args)
        modules = server_options.lora_modules

        from jaxllm.hub.adapter_files import fetch_adapter
        from jaxllm.models.resolve import resolve
        from jaxllm.server import lora_modules

        config = resolve(options)
        lora_modules.check(modules, options, server_options.served_model_name)
        adapters = {module.name: fetch_adapter(module.path, options) for module in modules}

        from jaxllm.verify import check

        outcomes = check(config, adapters, args.prompt_length)
    except JaxllmError as error:
        if args.json and not isinstance(error, UsageError):
            write(json.dumps({"agrees": None, "reason": str(error)}, indent=2) + "\n")
        raise
    notes = [*dict.fromkeys(gap for outcome in outcomes for gap in outcome.gaps)]
    if options.enable_lora and not modules:
        notes.append("No adapter was checked. Name some with --lora-modules.")
    given = [f for f in flags.server_flags() + flags.served_engine_flags() if f.name in args]
    if unchecked := [flag.option_strings[0] for flag in given if flag.name not in _CHECKED]:
        notes.append(f"No server was started. Not checked: {', '.join(unchecked)}.")

    agrees = not any(outcome.departure for outcome in outcomes)
    if args.json:
        report = {"agrees": agrees, "replicas": [*map(_as_json, outcomes)], "notes": notes}
        write(json.dumps(report, indent=2) + "\n")
    else:
        parts = [notes] if notes else []
        names = [f"Replica {n} of {options.model}" for n in range(len(outcomes))]
        names = names if len(names) > 1 else [options.model]
        parts = [*map(_table, names, outcomes), *parts, [*map(_conclusion, names, outcomes)]]
        write("\n\n".join("\n".join(part) for part in parts) + "\n")
    return 0 if agrees else DEPARTS


def _as_json(outcome: Outcome) -> dict[str, Any]:
    """Return the JSON report. docs/check.md describes its keys, which must never change."""

    def flat(verdict: Verdict) -> dict[str, Any]:
        (kind, layer, stage), *figures, where = verdict
        finite = (x if x is not None and math.isfinite(x) else None for x in figures)
        named = zip(("error", "noise", "worst_group", "worst_token"), finite, strict=True)
        return {"part": kind, "layer": layer, "stage": stage, **dict(named), "where": where}

    return {
        "dtype": outcome.dtype,
        "prompts": outcome.prompts,
        "departure": outcome.departure and flat(outcome.departure),
        "parts": [*map(flat, outcome.verdicts)],
    }


def _name(verdict: Verdict, outcome: Outcome) -> str:
    kind, layer, stage = verdict.part
    name = _NAMES.get(kind, f"layer {layer}")
    return name if stage is None or outcome.num_stages == 1 else f"{name} (stage {stage})"


def _table(subject: str, outcome: Outcome) -> list[str]:
    from jaxllm.verify.verdicts import GROUP_LIMIT, TOKEN_LIMIT

    def line(*cells: str) -> str:
        return "  {:<28}{:>13}{:>13}{:>13}{:>13}".format(*cells)

    lines = [
        f"{subject} in {outcome.dtype}: {sum(outcome.prompts.values()):,} tokens of "
        f"{len(outcome.prompts)} prompts",
        line("", "Error", "Noise", "Worst group", "Worst token"),
        line("limit, times the noise", "", "", f"{GROUP_LIMIT:.1f}", f"{TOKEN_LIMIT:.1f}"),
    ]
    for verdict in outcome.verdicts:
        in_nats = verdict.part.kind in ("head", "serving") and not outcome.pools
        sizes = (f"{x:.4f} nat" if in_nats else f"{x:.3%}" for x in verdict[1:3])
        ratios = (
            "-" if x is None else f"{x:.1f}" for x in (verdict.worst_group, verdict.worst_token)
        )
        lines.append(line(_name(verdict, outcome), *sizes, *ratios))
    return lines


def _conclusion(subject: str, outcome: Outcome) -> str:
    if (verdict := outcome.departure) is None:
        return f"{subject} agrees with the reference."
    ratio = max(verdict.worst_group, verdict.worst_token or 0)
    how = (
        f"by up to {ratio:,.1f} times what rounding explains"
        if math.isfinite(ratio)
        else "with values that are NaN or infinite"
    )
    sentence = (
        f"{subject} DEPARTS from the reference at {_name(verdict, outcome)}, {how}. "
        f"It is worst for {verdict.where}."
    )
    return textwrap.fill(sentence, 100, break_long_words=False, break_on_hyphens=False)
