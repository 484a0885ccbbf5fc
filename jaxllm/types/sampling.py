"""How a request chooses its tokens and when it stops."""

import math
import reprlib
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import InitVar, dataclass, field, fields
from enum import Enum
from typing import Any, Self

from jaxllm.types import checks
from jaxllm.types.errors import RequestError
from jaxllm.types.neutral import SAMPLING, takes_neutral
from jaxllm.types.structured import StructuredOutputsParams

MAX_LOGPROBS = 20
MAX_LOGIT_BIASES = 1024
MAX_STOP_TOKEN_IDS = 128
MAX_SAMPLES = 16384
MAX_STOP_STRINGS = 64
MAX_STOP_STRING_LENGTH = 1024
MAX_BAD_WORDS, MAX_BAD_WORD_LENGTH = 1024, 128
MAX_ALLOWED_TOKEN_IDS = 2**18

GREEDY_BELOW = 1e-5  # a temperature
_LARGEST_BIAS = 100.0
_LARGEST_REPETITION_PENALTY = 1e6  # this and its inverse keep float32 logits finite


class RequestOutputKind(Enum):
    """What each output of `AsyncLLM.generate` holds."""

    CUMULATIVE = 0  # all so far
    DELTA = 1  # what is new
    FINAL_ONLY = 2  # there is only one, at the end


def _help(text: str) -> dict[str, str]:
    return {"help": text}


@takes_neutral(SAMPLING)
@dataclass(kw_only=True)
class SamplingParams:
    """The settings of one request, with vLLM's names and defaults."""

    n: int = field(default=1, metadata=_help("The number of answers to sample for each prompt."))
    presence_penalty: float = field(
        default=0.0,
        metadata=_help(
            "Subtracted from the logit of each token that the answer already holds; -2 to 2."
        ),
    )
    frequency_penalty: float = field(
        default=0.0,
        metadata=_help(
            "Subtracted from a token's logit for each time that the answer holds it; -2 to 2."
        ),
    )
    repetition_penalty: float = field(
        default=1.0,
        metadata=_help(
            "Above 1, makes the tokens of the prompt and of the answer so far less likely."
        ),
    )
    temperature: float = field(
        default=1.0, metadata=_help("Divides the logits; 0 to 2. 0 takes the likeliest token.")
    )
    top_p: float = field(
        default=1.0,
        metadata=_help(
            "Sample from the fewest likeliest tokens whose probabilities add up to this."
        ),
    )
    top_k: int = field(
        default=0, metadata=_help("Sample from this many likeliest tokens. 0 or -1 is no limit.")
    )
    min_p: float = field(
        default=0.0,
        metadata=_help("Drop tokens whose probability is below this share of the likeliest one's."),
    )
    seed: int | None = field(
        default=None, metadata=_help("Makes the request's random draws repeatable.")
    )
    stop: str | list[str] | None = field(default=None, metadata=_help("Text that ends the answer."))
    stop_token_ids: list[int] | None = field(
        default=None, metadata=_help("Token ids that end the answer.")
    )
    ignore_eos: bool = field(
        default=False, metadata=_help("Go on past the model's end-of-sequence tokens.")
    )
    max_tokens: int | None = field(default=16, metadata=_help("The most tokens in an answer."))
    min_tokens: int = field(
        default=0, metadata=_help("The number of tokens before which nothing stops an answer.")
    )
    logprobs: int | None = field(
        default=None,
        metadata=_help(
            "Report the log probability of each new token, and of this many likeliest ones."
        ),
    )
    prompt_logprobs: int | None = field(
        default=None,
        metadata=_help(
            "Report the log probability of each prompt token, and of this many likeliest ones."
        ),
    )
    detokenize: bool = field(default=True, metadata=_help("Turn the answer's token ids into text."))
    skip_special_tokens: bool = field(
        default=True, metadata=_help("Leave special tokens out of the text.")
    )
    include_stop_str_in_output: bool = field(
        default=False, metadata=_help("Keep the stop string or stop token in the text.")
    )
    logit_bias: dict[int, float] | None = field(
        default=None, metadata=_help("Added to the logits of these token ids; -100 to 100.")
    )
    structured_outputs: StructuredOutputsParams | None = field(
        default=None,
        metadata=_help("A JSON schema, regex, choice or grammar that the answer must follow."),
    )
    allowed_token_ids: list[int] | None = field(
        default=None, metadata=_help("The only token ids that the answer may hold.")
    )
    bad_words: list[str] | None = field(
        default=None, metadata=_help("Words whose tokens the answer may not hold.")
    )
    thinking_token_budget: int | None = field(
        default=None,
        metadata=_help("The most tokens of reasoning, after which it is closed. -1 is no limit."),
    )
    # Not fields, since they change no answer and so are no flags.
    output_kind: InitVar[RequestOutputKind] = RequestOutputKind.CUMULATIVE
    routed_experts_prompt_start: InitVar[int] = 0  # prompt tokens to leave out of `routed_experts`

    def __post_init__(
        self, output_kind: RequestOutputKind, routed_experts_prompt_start: int
    ) -> None:
        if not isinstance(output_kind, RequestOutputKind):
            raise RequestError(
                f"output_kind must be a RequestOutputKind; got {reprlib.repr(output_kind)}."
            )
        vars(self)["output_kind"] = output_kind
        vars(self)["routed_experts_prompt_start"] = checks.integer(
            "routed_experts_prompt_start", routed_experts_prompt_start, 0
        )
        self.n = checks.integer("n", self.n, 1, MAX_SAMPLES)
        self.presence_penalty = checks.number("presence_penalty", self.presence_penalty, -2, 2)
        self.frequency_penalty = checks.number("frequency_penalty", self.frequency_penalty, -2, 2)
        self.repetition_penalty = checks.number(
            "repetition_penalty",
            self.repetition_penalty,
            1 / _LARGEST_REPETITION_PENALTY,
            _LARGEST_REPETITION_PENALTY,
        )
        self.temperature = checks.number("temperature", self.temperature, 0, 2)
        self.top_p = checks.number("top_p", self.top_p, 0, 1)
        self.top_k = checks.integer("top_k", self.top_k, -1)
        self.min_p = checks.number("min_p", self.min_p, 0, 1)
        self.seed = _seed(self.seed)
        self.stop = _strings("stop", self.stop, MAX_STOP_STRINGS, MAX_STOP_STRING_LENGTH)
        self.stop_token_ids = _token_ids("stop_token_ids", self.stop_token_ids, MAX_STOP_TOKEN_IDS)
        self.allowed_token_ids = _allowed_token_ids(self.allowed_token_ids)
        self.bad_words = _strings("bad_words", self.bad_words, MAX_BAD_WORDS, MAX_BAD_WORD_LENGTH)
        if self.thinking_token_budget is not None:
            budget = checks.integer("thinking_token_budget", self.thinking_token_budget, -1, 2**31)
            self.thinking_token_budget = None if budget == -1 else budget
        if self.max_tokens is not None:
            self.max_tokens = checks.integer("max_tokens", self.max_tokens, 1)
        self.min_tokens = checks.integer("min_tokens", self.min_tokens, 0)
        self.logprobs = _logprobs("logprobs", self.logprobs)
        self.prompt_logprobs = _logprobs("prompt_logprobs", self.prompt_logprobs)
        self.logit_bias = _logit_bias(self.logit_bias)
        if self.structured_outputs is not None:
            self.structured_outputs = StructuredOutputsParams.of(self.structured_outputs)
        for name in _SWITCHES:
            setattr(self, name, checks.switch(name, getattr(self, name)))

        if self.top_p == 0:
            raise RequestError("top_p must be above 0. For the likeliest token, use temperature 0.")
        if self.n > 1 and self.temperature == 0:
            raise RequestError(
                f"n must be 1 at temperature 0, where all answers are the same; got {self.n}."
            )
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise RequestError(
                f"min_tokens ({self.min_tokens}) must not be above max_tokens ({self.max_tokens})."
            )
        if self.stop and not self.detokenize:
            raise RequestError("stop needs text: set detokenize=True, or use stop_token_ids.")

    def clone(self) -> Self:
        """Return a deep copy, validated as a new one would be."""
        if unknown := vars(self).keys() - _ACCEPTED:
            raise RequestError(
                f"SamplingParams has no setting {min(unknown)!r}. It has: {', '.join(_NAMES)}."
            )
        return type(self)(**vars(self))


NOT_FIELDS = ("output_kind", "routed_experts_prompt_start")
_NAMES = [setting.name for setting in fields(SamplingParams)]
_ACCEPTED = {*_NAMES, *SAMPLING, *NOT_FIELDS}
_SWITCHES = [setting.name for setting in fields(SamplingParams) if setting.type is bool]


def check_max_logprobs(name: str, count: int | None, max_logprobs: int | None) -> None:
    """Refuse a request for more log probabilities than the operator allows."""
    if count is not None and max_logprobs is not None and count > max_logprobs:
        raise RequestError(
            f"{name} must be at most {max_logprobs}, which is what --max-logprobs allows; "
            f"got {count}."
        )


def _seed(value: Any) -> int | None:
    if value is None:
        return None
    seed = checks.integer("seed", value, -(2**63), 2**64 - 1)
    return None if seed == -1 else seed


def _logprobs(name: str, value: Any) -> int | None:
    if value is None:
        return None
    # vLLM reads True as 1 and False as 0 here, and scripts rely on it.
    return checks.integer(name, int(value) if isinstance(value, bool) else value, 0, MAX_LOGPROBS)


def _entries(name: str, value: Any, limit: int) -> Collection[Any]:
    if value is None:
        return ()
    if not isinstance(value, Collection) or isinstance(value, str | bytes):
        raise RequestError(f"{name} must be a list; got {reprlib.repr(value)}.")
    if len(value) > limit:
        raise RequestError(f"{name} may have at most {limit} entries; got {len(value)}.")
    return value


def _strings(name: str, value: Any, limit: int, longest: int) -> list[str]:
    entries = _entries(name, [value] if isinstance(value, str) else value, limit)
    strings = [checks.text(f"Each entry of {name}", entry) for entry in entries]
    for string in strings:
        if not 1 <= len(string) <= longest:
            raise RequestError(
                f"Each entry of {name} must have 1 to {longest} characters; got {len(string)}."
            )
    return strings


def _token_ids(name: str, value: Any, limit: int) -> list[int]:
    entries, subject = _entries(name, value, limit), f"Each entry of {name}"
    return [checks.integer(subject, entry, 0) for entry in entries]


def _allowed_token_ids(value: Any) -> list[int] | None:
    if value is None:
        return None
    if not (token_ids := _token_ids("allowed_token_ids", value, MAX_ALLOWED_TOKEN_IDS)):
        raise RequestError("allowed_token_ids is empty. List at least one, or leave it out.")
    return token_ids


def _logit_bias(value: Any) -> dict[int, float] | None:
    if value is None:
        return None
    if not isinstance(value, Mapping):
        raise RequestError(f"logit_bias must map token ids to numbers; got {reprlib.repr(value)}.")
    biases = {}
    for key, entry in _entries("logit_bias", value.items(), MAX_LOGIT_BIASES):
        if isinstance(key, str):  # JSON has no other keys
            with suppress(ValueError):
                key = int(key)
        token_id = checks.integer("Each key of logit_bias", key, 0)
        bias = checks.number(f"logit_bias[{token_id}]", entry, -math.inf, math.inf)
        biases[token_id] = max(-_LARGEST_BIAS, min(bias, _LARGEST_BIAS))
    return biases
