"""The settings and the results of beam search, with vLLM's fields."""

from dataclasses import dataclass

from jaxllm.types import checks
from jaxllm.types.lora import LoRARequest
from jaxllm.types.neutral import BEAM_SEARCH, takes_neutral
from jaxllm.types.outputs import PositionLogprobs
from jaxllm.types.sampling import MAX_LOGPROBS


@takes_neutral(BEAM_SEARCH)
@dataclass(frozen=True)
class BeamSearchParams:
    beam_width: int
    max_tokens: int
    ignore_eos: bool = False
    temperature: float = 0.0  # above 0, a sampled token joins each beam's likeliest ones
    length_penalty: float = 1.0  # beams rank by their logprob over their length to this power

    def __post_init__(self) -> None:
        checks.integer("beam_width", self.beam_width, 1, MAX_LOGPROBS // 2)
        checks.integer("max_tokens", self.max_tokens, 1)
        checks.switch("ignore_eos", self.ignore_eos)
        checks.number("temperature", self.temperature, 0, 2)
        checks.number("length_penalty", self.length_penalty, -16, 16)


@dataclass
class BeamSearchSequence:
    tokens: list[int]  # the prompt's, and then the answer's
    logprobs: list[PositionLogprobs]  # the candidates for each token of the answer
    lora_request: LoRARequest | None = None
    cum_logprob: float = 0.0
    text: str | None = None  # of all the tokens
    finish_reason: str | None = None  # "stop" or "length"
    stop_reason: int | str | None = None


@dataclass
class BeamSearchOutput:
    sequences: list[BeamSearchSequence]  # the best first
