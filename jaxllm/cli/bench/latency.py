"""Time one batch of random prompts, again and again."""

import random
import time
from argparse import ArgumentParser, Namespace

from jaxllm.cli.bench import offline, values

_PERCENTILES = (10, 25, 50, 75, 90, 99)
_MAX_TOKEN_ID = 10_000


def add_arguments(parser: ArgumentParser) -> None:
    for flag, kind, default, help in (
        ("--input-len", values.positive, 32, "The tokens of each prompt."),
        ("--output-len", values.positive, 128, "The tokens of each answer."),
        ("--batch-size", values.positive, 8, "The prompts."),
        ("--num-iters-warmup", values.count, 10, "Runs that are not timed."),
        ("--num-iters", values.positive, 30, "Runs that are timed."),
    ):
        help += f" (default: {default})"
        parser.add_argument(flag, type=kind, default=default, metavar="N", help=help)
    offline.add_arguments(parser)


def run(args: Namespace) -> int:
    import numpy as np

    vars(args).setdefault("enable_prefix_caching", False)  # or only the first run would prefill
    params, rng = offline.sampling(args, args.output_len), random.Random(0)
    seconds = []
    with offline.start(args) as llm:
        has_tokenizer = not getattr(args, "skip_tokenizer_init", False)
        ids = range(min(_MAX_TOKEN_ID, len(llm.get_tokenizer())) if has_tokenizer else 256)
        prompts = [rng.choices(ids, k=args.input_len) for _ in range(args.batch_size)]
        for _ in range(args.num_iters_warmup + args.num_iters):
            start = time.perf_counter()
            outputs = llm.generate(prompts, params, use_tqdm=False)
            seconds.append(time.perf_counter() - start)
            offline.check_lengths([args.output_len] * len(prompts), outputs)
    timed = seconds[args.num_iters_warmup :]
    mean = sum(timed) / len(timed)
    percentiles = dict(zip(_PERCENTILES, np.percentile(timed, _PERCENTILES).tolist(), strict=True))
    print(f"Avg latency: {mean} seconds")
    for percent, value in percentiles.items():
        print(f"{percent}% percentile latency: {value} seconds")
    offline.save(args, {"avg_latency": mean, "latencies": timed, "percentiles": percentiles})
    return 0
