"""Time a dataset that is given to the engine all at once."""

import time
from argparse import ArgumentParser, Namespace

from jaxllm.cli.bench import datasets, offline, values


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--backend", choices=["vllm", "jaxllm"], help="Both mean this engine.")
    parser.add_argument(
        "--num-warmups", type=values.count, default=0, metavar="N", help="Prompts to run first."
    )
    datasets.add_arguments(parser)
    offline.add_arguments(parser)


def run(args: Namespace) -> int:
    datasets.name_of(args)
    with offline.start(args) as llm:
        samples = datasets.samples(args, llm.get_tokenizer(), getattr(args, "seed", None) or 0)
        prompts = [each.prompt for each in samples]
        params = [offline.sampling(args, each.output_len) for each in samples]
        if count := args.num_warmups:
            llm.generate(prompts[:count], params[:count], use_tqdm=False)
            llm.reset_prefix_cache()
        start = time.perf_counter()
        outputs = llm.generate(prompts, params)
        seconds = time.perf_counter() - start
    offline.check_lengths([each.output_len for each in samples], outputs)
    tokens_in = sum(len(each.prompt_token_ids) for each in outputs)
    tokens_out = sum(len(answer.token_ids) for each in outputs for answer in each.outputs)
    tokens = tokens_in + tokens_out
    print(
        f"Throughput: {len(outputs) / seconds:.2f} requests/s, {tokens / seconds:.2f} total "
        f"tokens/s, {tokens_out / seconds:.2f} output tokens/s"
    )
    print(f"Total num prompt tokens:  {tokens_in}\nTotal num output tokens:  {tokens_out}")
    results = {
        "elapsed_time": seconds,
        "num_requests": len(outputs),
        "total_num_tokens": tokens,
        "requests_per_second": len(outputs) / seconds,
        "tokens_per_second": tokens / seconds,
    }
    offline.save(args, results)
    return 0
