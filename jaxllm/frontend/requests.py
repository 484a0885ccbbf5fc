"""Checks a prompt and its sampling parameters against the model, and makes engine requests."""

import itertools
import random
import threading
from collections.abc import Callable, Iterable

from msgspec.structs import replace

from jaxllm.config.engine import EngineConfig
from jaxllm.config.reasoning import ReasoningMarkers, markers_of
from jaxllm.frontend import cache_scope, token_rules
from jaxllm.frontend.generation import Generation
from jaxllm.frontend.grammars.constraints import Constraints
from jaxllm.frontend.images.prompts import ImagePrompts
from jaxllm.frontend.prompt import Prompt, StartedPrompt, checked_token_ids, packed_token_ids
from jaxllm.frontend.tokenizer import Tokenizer, needed_for
from jaxllm.frontend.tokenizer.encoding import Overflow, TextEncoder
from jaxllm.types import checks
from jaxllm.types.errors import RequestError
from jaxllm.types.requests import AdapterRef, Constraint, EngineRequest, SamplerSettings
from jaxllm.types.sampling import (
    GREEDY_BELOW,
    MAX_STOP_TOKEN_IDS,
    SamplingParams,
    check_max_logprobs,
)
from jaxllm.types.token_ids import TokenIds

# Each of a request's `n` answers may repeat the prompt, and attends to all of it.
MAX_PROMPT_TOKENS_OF_ALL_SAMPLES = 2**25
MAX_ROUTES_BYTES = 2**30  # and each has the routed experts of the prompt


class RequestBuilder:
    """Prepares requests to generate, in the current cache scope. It is thread-safe."""

    def __init__(
        self,
        config: EngineConfig,
        tokenizer: Tokenizer | None,
        encoder: TextEncoder | None,
        images: ImagePrompts | None,
        ends_of_turns: Iterable[int],
    ) -> None:
        self.max_model_len = config.max_model_len
        self._vocab_size, self._routes = config.model.vocab_size, config.routes
        self._max_logprobs = config.options.max_logprobs
        self._tokenizer, self._encoder, self._images = tokenizer, encoder, images
        self._eos_token_id = None if tokenizer is None else tokenizer.eos_token_id
        self.eos_token_ids = {
            token_id
            for token_id in (self._eos_token_id, *config.eos_token_ids, *ends_of_turns)
            if token_id is not None and 0 <= token_id < self._vocab_size
        }
        self.constraints: Constraints | None = None
        if tokenizer is not None and config.pooling is None:
            backend = tokenizer.pretrained.backend_tokenizer
            self.constraints = Constraints(backend, self._vocab_size, self.eos_token_ids)
        self._reasoning = markers_of(config.options.reasoning_config)
        self._lock = threading.Lock()
        self._seeds = random.Random(config.options.seed)
        self._request_ids = itertools.count()  # as users see them
        self._next_id = 0  # the engine has an id for each of a request's `n` answers

    def use_reasoning_markers(self, opener: str, closer: str) -> None:
        self._reasoning = (self._reasoning or ReasoningMarkers(opener, closer))._replace(
            closer=closer
        )

    def start(
        self,
        prompt: Prompt,
        params: SamplingParams,
        adapter: AdapterRef | None,
        new_generation: Callable[..., Generation],
    ) -> Generation:
        """Return a generation with an engine request for each of `params.n` answers."""
        params = params.clone()
        token_ids = self._engine_token_ids(prompt, params.n)
        shown = TokenIds.of(prompt.token_ids) if prompt.tiles else token_ids
        ending_ids = self._stop_token_ids(params)
        with cache_scope.salted(prompt.cache_salt):
            scope, constraint = cache_scope.current(), self._constraint(params)
        passes_eos = params.ignore_eos and constraint is None  # a finished grammar must end
        stop_token_ids = sorted(set(params.stop_token_ids or ())) if passes_eos else ending_ids
        if params.stop:
            needed_for("A stop string", self._tokenizer)
        room = self.max_model_len - len(prompt.token_ids)
        max_tokens = min(params.max_tokens or room, room)
        sampler = self._sampler(params, max_tokens, ending_ids)
        rules = token_rules.rules_of(
            params, token_ids, self._vocab_size, self._encode, self._reasoning
        )
        with self._lock:
            seed = self._seeds.getrandbits(64) if params.seed is None else params.seed % 2**64
            request_id = str(next(self._request_ids))
            first_id = self._next_id
            self._next_id += params.n
        first = EngineRequest(
            id=first_id,
            prompt_token_ids=token_ids,
            max_tokens=max_tokens,
            stop_token_ids=stop_token_ids,
            sampler=replace(sampler, seed=seed, prompt_logprobs=params.prompt_logprobs),
            adapter=adapter,
            tiles=prompt.tiles,
            constraint=constraint,
            rules=rules,
            cache_scope=scope,
            first_route=self._first_route(params, len(token_ids)),
        )
        return new_generation(
            StartedPrompt(shown, prompt.text),
            params,
            [first, *(first.child_request(first_id + n, n) for n in range(1, params.n))],
            request_id=request_id,
            pieces=self._tokenizer.pieces if self._tokenizer and params.detokenize else None,
            eos_token_id=None if passes_eos else self._eos_token_id,
            routes=self._routes,
        )

    def _first_route(self, params: SamplingParams, length: int) -> int:
        name, routes = "routed_experts_prompt_start", self._routes
        first: int = vars(params)[name]
        if routes is None and first:
            raise RequestError(f"{name} needs an engine with --enable-return-routed-experts.")
        if first > length:
            raise RequestError(f"{name} is {first}, but the prompt has only {length} tokens.")
        if routes and params.n * (length - first) * routes.row_bytes > MAX_ROUTES_BYTES:
            raise RequestError(
                f"The routed experts of this prompt in {params.n} answers would take over "
                f"{MAX_ROUTES_BYTES >> 30} GiB. Lower n, or raise {name}."
            )
        return first

    def _encode(self, text: str) -> list[int]:
        encoder = needed_for("A text prompt", self._encoder)
        return encoder.encode(text, add_special_tokens=False, overflow=Overflow.KEEP_ALL)

    def _constraint(self, params: SamplingParams) -> Constraint | None:
        if params.structured_outputs is None:
            return None
        ignored = self.eos_token_ids.difference(params.stop_token_ids or ())
        return needed_for("Structured output", self.constraints).of(
            params.structured_outputs, params.n, sorted(ignored) if params.ignore_eos else []
        )

    def _engine_token_ids(self, prompt: Prompt, num_samples: int) -> TokenIds:
        length, max_model_len = len(prompt.token_ids), self.max_model_len
        if length == 0:
            raise RequestError("The prompt is empty: it needs at least one token.")
        if length >= max_model_len:
            raise RequestError(
                f"The prompt has {length} tokens{' with its images' if prompt.tiles else ''}, but "
                f"max_model_len is {max_model_len}, and that must hold at least one new token too. "
                "Shorten the prompt or raise --max-model-len."
            )
        if num_samples * length > MAX_PROMPT_TOKENS_OF_ALL_SAMPLES:
            raise RequestError(
                f"n ({num_samples}) times the prompt's {length} tokens may be at most "
                f"{MAX_PROMPT_TOKENS_OF_ALL_SAMPLES}. Split it into several requests."
            )
        name = "prompt_token_ids" if prompt.text is None else "the tokenized prompt"
        token_ids = prompt.token_ids
        if self._images and prompt.tiles:
            token_ids = self._images.for_engine(prompt)
        return packed_token_ids(name, token_ids, self._vocab_size)

    def _stop_token_ids(self, params: SamplingParams) -> list[int]:
        """Return the ids that min_tokens suppresses. As in vLLM, an ignored EOS is among them."""
        given = checked_token_ids("stop_token_ids", params.stop_token_ids or (), self._vocab_size)
        token_ids = self.eos_token_ids.union(given)
        if len(token_ids) > MAX_STOP_TOKEN_IDS:
            raise RequestError(
                f"stop_token_ids and the model's end-of-sequence ids together may be at most "
                f"{MAX_STOP_TOKEN_IDS}; got {len(token_ids)}."
            )
        if params.min_tokens and len(token_ids) == self._vocab_size:
            raise RequestError("min_tokens cannot be met: every token is in stop_token_ids.")
        return sorted(token_ids)

    def _sampler(
        self, params: SamplingParams, max_tokens: int, ending_ids: list[int]
    ) -> SamplerSettings:
        logit_bias = params.logit_bias or {}
        checked_token_ids("logit_bias", logit_bias, self._vocab_size)
        for name in ("logprobs", "prompt_logprobs"):
            if (count := getattr(params, name)) is not None:
                check_max_logprobs(name, count, self._max_logprobs)
                checks.integer(name, count, 0, self._vocab_size)
        greedy = SamplerSettings(
            presence_penalty=params.presence_penalty,
            frequency_penalty=params.frequency_penalty,
            repetition_penalty=params.repetition_penalty,
            logit_bias=logit_bias,
            min_tokens=min(params.min_tokens, max_tokens),
            held_token_ids=ending_ids if params.min_tokens else [],
            logprobs=params.logprobs,
        )
        if params.temperature < GREEDY_BELOW:
            return greedy
        return replace(
            greedy,
            temperature=params.temperature,
            top_p=params.top_p,
            top_k=params.top_k if 0 < params.top_k < self._vocab_size else 0,
            min_p=params.min_p,
        )
