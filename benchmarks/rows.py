"""The rows of the benchmark's table, and the ratios to vLLM that the project aims for."""

from typing import NamedTuple


class Row(NamedTuple):
    case: str
    key: str
    unit: str

    @property
    def more_is_better(self) -> bool:
        return self.key.endswith(("_per_s", "_tokens"))


ROWS = [
    Row("startup", "seconds", "s to the first token"),
    Row("restart", "seconds", "s to the first token"),
    Row("latency", "ms_per_token", "ms per token"),
    Row("latency", "first_token_ms", "ms to the first token"),
    Row("batch32", "decode_ms_per_step", "ms per step"),
    Row("batch32", "total_tokens_per_s", "tokens/s, in and out"),
    Row("prefill", "ms", "ms"),
    Row("throughput", "output_tokens_per_s", "tokens/s"),
    Row("sampled", "output_tokens_per_s", "tokens/s"),
    Row("lora", "output_tokens_per_s", "tokens/s, 8 adapters"),
    Row("lora", "ms_per_token", "ms per token, 1 adapter"),
    Row("lora", "first_token_ms", "ms to the first token, 1 adapter"),
    Row("coldstart", "seconds", "s to the first token"),
    *(Row("prefills", f"of_{n}_ms", f"ms for {n:,} tokens") for n in (1030, 2060, 4100)),
    *(Row("batches", f"of_{n}_ms", f"ms per step of {n}") for n in (48, 96, 160)),
    Row("long", "prefill_ms", "ms for 64,000 tokens"),
    *(Row("long", f"turn_of_{n}_ms", f"ms for a turn of {n:,}") for n in (64, 256, 1024)),
    Row("long", "alone_ms", "ms per step, alone"),
    Row("long", "beside_31_ms", "ms per step, beside 31"),
    Row("agents", "seconds", "s"),
    Row("rollouts", "output_tokens_per_s", "tokens/s"),
    Row("scoring", "seconds", "s"),
    Row("json", "of_1_tokens_per_s", "tokens/s, 1 request"),
    Row("json", "of_64_tokens_per_s", "tokens/s, 64 requests"),
    Row("capacity", "stated_tokens", "tokens, as stated"),
    Row("capacity", "held_tokens", "tokens, when filled"),
    Row("capacity", "ms_per_token", "ms per token, when filled"),
    Row("capacity", "later_ms_per_token", "ms per token, 1,000 steps later"),
    *(
        row
        for case in ("recompute", "offload")
        for row in (
            Row(case, "seconds", "s for a round of 16 turns"),
            Row(case, "cached_tokens", "tokens of a turn that were cached"),
        )
    ),
    Row("embed", "input_tokens_per_s", "tokens/s, in texts of 16 to 512"),
    Row("image", "first_token_ms", "ms to the first token"),
    Row("image", "ms_per_token", "ms per token"),
    Row("draft1", "ms_per_token", "ms per token"),
    Row("draft32", "decode_ms_per_step", "ms per token of each"),
    Row("draft256", "output_tokens_per_s", "tokens/s"),
    Row("falling", "ms_per_token", "ms per token"),
    Row("wrong", "ms_per_token", "ms per token"),
]

CHECKOUT_TARGET = 0.98  # a change may cost a row 2%
OFFLOAD_TARGET = 2.5  # over jaxllm's own speed with no offload, for Llama-3.1-8B
DRAFT_TARGETS = {"draft256": 0.97, "wrong": 0.97}  # over jaxllm's own speed with no speculation

_LLAMA_8B_FP8 = {"long.prefill_ms": 1, "long.turn_of_64_ms": 1.3, "long.beside_31_ms": 1.15}

# By the name of the model's folder, and whether the KV cache is FP8.
TARGETS: dict[tuple[str, bool], dict[str, float]] = {
    ("llama-3.1-8b", False): {
        "startup.seconds": 2,
        "restart.seconds": 4,
        "latency.ms_per_token": 1.4,
        "batch32.decode_ms_per_step": 1.2,
        "prefill.ms": 1,
        "throughput.output_tokens_per_s": 1.05,
        "sampled.output_tokens_per_s": 1.05,
        "lora.output_tokens_per_s": 1.3,
        "coldstart.seconds": 2,
        **{f"prefills.of_{n}_ms": 1.02 for n in (1030, 2060, 4100)},
        **{f"batches.of_{n}_ms": 1.12 for n in (48, 96, 160)},
        "long.prefill_ms": 1.02,
        "long.turn_of_64_ms": 1.3,
        "long.turn_of_256_ms": 1.15,
        "long.beside_31_ms": 1.15,
        "agents.seconds": 1.35,
        "rollouts.output_tokens_per_s": 1.3,
        "scoring.seconds": 1.05,
        "capacity.stated_tokens": 0.96,
        "capacity.held_tokens": 0.96,
        "offload.seconds": 1.1,
        "draft1.ms_per_token": 1.45,
    },
    ("llama-3.1-8b", True): _LLAMA_8B_FP8,
    ("llama-3.1-8b-fp8-dynamic", True): _LLAMA_8B_FP8,
    ("llama-3.2-1b", False): {
        "latency.ms_per_token": 1.8,
        "throughput.output_tokens_per_s": 1.2,
        "json.of_1_tokens_per_s": 2.5,
        "json.of_64_tokens_per_s": 1.5,
    },
    ("gemma-3-1b", False): {
        "latency.ms_per_token": 1.8,
        "throughput.output_tokens_per_s": 1.2,
        "sampled.output_tokens_per_s": 1.2,
    },
    ("qwen3-30b-a3b-fp8", False): {
        "latency.ms_per_token": 1.4,
        "throughput.output_tokens_per_s": 1.1,
    },
    ("qwen3-8b-w4a16", False): {
        "latency.ms_per_token": 1.7,
        "batch32.decode_ms_per_step": 1.25,
        "prefill.ms": 0.97,
        "throughput.output_tokens_per_s": 1,
    },
    ("gpt-oss-20b", False): {
        "latency.ms_per_token": 1.8,
        "prefill.ms": 1,
        "throughput.output_tokens_per_s": 1.1,
    },
    **{
        (model, False): {
            "latency.ms_per_token": latency,
            "prefill.ms": 1,
            "throughput.output_tokens_per_s": throughput,
        }
        | ({"agents.seconds": agents} if agents else {})
        for model, latency, throughput, agents in [
            ("qwen3.5-9b", 1.45, 1.1, 1.4),
            ("qwen3.6-35b-a3b-fp8", 2, 1.15, 1.4),
            ("gemma-4-26b-a4b", 1.7, 1.1, 1.3),
            ("glm-4.7-flash", 1.7, 1.1, None),
            ("nemotron-3-nano-30b-a3b", 1.7, 1.1, None),
        ]
    },
    ("qwen3-embedding-0.6b", False): {"embed.input_tokens_per_s": 1.3},
    ("bert-base", False): {"embed.input_tokens_per_s": 1.3},
    ("llama-4-maverick-fp8-4l", True): {
        "latency.ms_per_token": 1.15,
        "throughput.output_tokens_per_s": 1,
    },
}
TARGETS["qwen3.5-9b", False] |= {"draft1.ms_per_token": 1.45, "draft32.decode_ms_per_step": 1.2}
