"""Measures how often draft tokens are accepted, and whether the answers stay the same."""

import argparse
from typing import Any

from jaxllm import LLM, SamplingParams

_FUNCTION = """def total_price(items, tax_rate):
    total = 0
    for item in items:
        total += item["price"] * item["count"]
    return round(total * (1 + tax_rate), 2)"""
_NOTICE = (
    "The libary will be closed on Monday for repairs to the roof. Books that are due on that day "
    "can be returned on Tuesday with no fine. The reading room on the second floor will stay "
    "closed untill the end of the month."
)
PROMPTS = {
    "editing": [
        f"Rename the variable total to amount in this function:\n\n{_FUNCTION}",
        f"Add a docstring to this function:\n\n{_FUNCTION}",
        f"Correct the spelling in this text:\n\n{_NOTICE}",
        f"Rewrite this text with Friday in place of Monday:\n\n{_NOTICE}",
    ],
    "open": [
        "Why is the sky blue?",
        "Write a short story about a lighthouse.",
        "How do I make pancakes?",
        "Explain what a hash table is.",
    ],
}
TEMPERATURES = (0.0, 0.8)
MAX_TOKENS, DRAFT_TOKENS = 96, 4


def answer(model: str, speculation: dict[str, Any] | None) -> dict[tuple[str, float], Any]:
    """Returns answers and counts of draft and accepted tokens, by prompt and temperature."""
    results = {}
    with LLM(model, max_model_len=512, speculative_config=speculation) as llm:
        for kind, prompts in PROMPTS.items():
            for temperature in TEMPERATURES:
                params = SamplingParams(temperature=temperature, seed=0, max_tokens=MAX_TOKENS)
                chats: Any = [[{"role": "user", "content": prompt}] for prompt in prompts]
                before = llm._client.stats()
                outputs = llm.chat(chats, params, use_tqdm=False)
                after = llm._client.stats()
                results[kind, temperature] = (
                    [output.outputs[0].token_ids for output in outputs],
                    after.num_draft_tokens - before.num_draft_tokens,
                    after.num_accepted_tokens - before.num_accepted_tokens,
                )
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("draft", nargs="?", help="a draft model to measure as well")
    args = parser.parse_args()
    methods: dict[str, dict[str, Any]] = {"ngram": {"prompt_lookup_min": 2, "prompt_lookup_max": 5}}
    if args.draft:
        methods["draft_model"] = {"model": args.draft}

    plain = answer(args.model, None)
    print("| Method | Prompts | Temperature | Accepted | Tokens a step | Same answers |")
    print("| --- | --- | --: | --: | --: | --: |")
    for method, settings in methods.items():
        speculation = {"method": method, "num_speculative_tokens": DRAFT_TOKENS, **settings}
        for case, (answers, drafted, accepted) in answer(args.model, speculation).items():
            tokens = sum(map(len, answers))
            same = sum(ours == theirs for ours, theirs in zip(answers, plain[case][0], strict=True))
            cells = [method, *map(str, case), f"{accepted / max(1, drafted):.0%} of {drafted}"]
            cells += [f"{tokens / (tokens - accepted):.2f}", f"{same} of {len(answers)}"]
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
