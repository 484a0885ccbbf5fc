"""POST /v1/completions."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from jaxllm.frontend import Frontend, Generation, Prompt
from jaxllm.frontend.logprobs import Positions
from jaxllm.frontend.prompt import StartedPrompt
from jaxllm.frontend.requests import MAX_PROMPT_TOKENS_OF_ALL_SAMPLES
from jaxllm.server.endpoint import ParsedRequest, Reply
from jaxllm.server.http.endpoint import Json
from jaxllm.server.http.errors import HttpError
from jaxllm.server.http.long_json import LongArray
from jaxllm.server.http.openai import fields, logprobs, sampling
from jaxllm.server.http.openai.endpoint import OpenAIEndpoint
from jaxllm.server.http.openai.reply import OpenAIReply
from jaxllm.server.service import Service
from jaxllm.server.truncation import overflow_for
from jaxllm.types.outputs import Delta
from jaxllm.types.sampling import MAX_SAMPLES, SamplingParams

DEFAULT_MAX_TOKENS = 16
MAX_PROMPTS = 1024
# Of prompts, in all choices together: each choice repeats those of its prompt.
MAX_REPEATED_LOGPROBS = 2**23


class CompletionEndpoint(OpenAIEndpoint):
    def take_fields(self, document: Json) -> ParsedRequest[Reply]:
        request = fields.take(fields.Completion, document)
        fields.refuse_misplaced(document, fields.CHAT_ONLY, "It is for /v1/chat/completions.")
        request.max_tokens = sampling.named_max_tokens(request)
        return ParsedRequest(
            partial(CompletionReply, self._service, request),
            has_grammar=sampling.may_be_constrained(request),
            cache_salt=request.cache_salt,
        )


class CompletionReply(OpenAIReply):
    ID_PREFIX = "cmpl"
    WHOLE_OBJECT = CHUNK_OBJECT = "text_completion"

    def __init__(self, service: Service, request: fields.Completion) -> None:
        frontend = service.frontend
        service.adapter_for(request.model)  # to refuse before the prompts are tokenized
        # The engine always makes a token, which is then left out.
        self._only_echo = request.echo and request.max_tokens == 0
        max_tokens = DEFAULT_MAX_TOKENS if request.max_tokens is None else request.max_tokens
        scores_echo = request.echo and request.prompt_logprobs is None
        params = sampling.sampling_params(
            frontend,
            request,
            max_tokens=1 if self._only_echo else max_tokens,
            logprobs=request.logprobs,
            prompt_logprobs=request.logprobs if scores_echo else request.prompt_logprobs,
        )
        generations = _start_generations(frontend, request, params)
        frontend.prioritize(generations, request.priority)
        adapter = service.adapter_for(request.model)
        for generation in generations:
            generation.use_adapter(adapter)
        super().__init__(service, request, generations)

        self._echoes = [
            _echo(frontend, each.prompt, request) for each in generations if request.echo
        ]
        self._scores: dict[int, Any] = {}  # by prompt
        self._num_begun = [0] * len(generations)  # answers, by prompt
        self._early: dict[int, list[Delta]] = {}  # by prompt, while its scores are awaited
        if request.echo and params.logprobs is not None:
            self._early = {prompt: [] for prompt in range(len(generations))}
        self._unbegun = set(range(params.n * len(generations)))
        self._logprobs = [
            logprobs.CompletionLogprobs(self._formatter)
            for _ in self._unbegun
            if params.logprobs is not None
        ]

    def _events(self, prompt: int, delta: Delta) -> Iterator[bytes]:
        for each in self._in_echo_order(prompt, delta):
            yield self._event(self._text_choice(prompt, each))

    def _whole(self) -> Json:
        return {"choices": LongArray([choice] for choice in self._whole_choices())}

    def _whole_choices(self) -> Iterator[Json]:
        for prompt, generation in enumerate(self.generations):
            for delta in generation.whole_deltas():
                if delta.index == 0:
                    scores = self._scores[prompt] = delta.prompt_logprobs
                choice = self._text_choice(prompt, delta)
                yield choice | {"prompt_logprobs": logprobs.prompt_logprobs(scores)}

    def _in_echo_order(self, prompt: int, delta: Delta) -> list[Delta]:
        """Return the deltas that can be sent now, holding back those that lack prompt logprobs.

        Every choice echoes the logprobs that come with the first, which may not begin first.
        """
        if prompt not in self._early:
            return [delta]
        if delta.prompt_logprobs is None:
            self._early[prompt].append(delta)
            return []
        self._scores[prompt] = delta.prompt_logprobs
        return [delta, *self._early.pop(prompt)]

    def _text_choice(self, prompt: int, output: Delta) -> Json:
        if self._only_echo:
            output = Delta(
                output.index,
                "",
                [],
                [],
                finish_reason="length",
                routed_experts=output.routed_experts,
            )
        index = prompt * self._n + output.index
        choice = self._choice(index, output)
        text, token_ids = output.text, output.token_ids
        positions: Any = output.logprobs or Positions([], None)
        if index in self._unbegun:
            self._unbegun.remove(index)
            prompt_token_ids = self.generations[prompt].prompt.token_ids
            if self._with_token_ids:
                choice["prompt_token_ids"] = prompt_token_ids[:]
            if self._echoes:
                text = self._echoes[prompt] + text
            if self._echoes and self._logprobs:
                token_ids = prompt_token_ids[:] + token_ids
                positions = self._scores[prompt] + positions
            self._num_begun[prompt] += 1
            if self._num_begun[prompt] == self._n:
                self._scores.pop(prompt, None)
        choice["text"] = text
        if self._logprobs:
            choice["logprobs"] = self._logprobs[index].next(token_ids, positions)
        return choice


def _start_generations(
    frontend: Frontend, request: fields.Completion, params: SamplingParams
) -> list[Generation]:
    """Tokenize and start each prompt in turn, as starting packs its token ids."""
    given = _prompt_list(request.prompt)
    if len(given) * params.n > MAX_SAMPLES:
        raise _too_many(f"The number of prompts times n may be at most {MAX_SAMPLES}")
    keep_first = request.truncation_side == "right"
    overflow = overflow_for(request.truncate_prompt_tokens, keep_first=keep_first)
    generations, num_tokens = [], 0
    for each in given:
        prompt = Prompt(each)
        if isinstance(each, str):
            prompt = frontend.from_text(
                each, [], None, add_special_tokens=request.add_special_tokens, overflow=overflow
            )
        prompt = sampling.fit_prompt(prompt, request, request.max_tokens, frontend.config)
        num_tokens += params.n * len(prompt.token_ids)
        if num_tokens > MAX_PROMPT_TOKENS_OF_ALL_SAMPLES:
            raise _too_many(
                f"The prompts' tokens times n may be at most {MAX_PROMPT_TOKENS_OF_ALL_SAMPLES}"
            )
        count = params.prompt_logprobs
        if count is not None and num_tokens * (count + 1) > MAX_REPEATED_LOGPROBS:
            raise _too_many(
                f"An answer may hold at most {MAX_REPEATED_LOGPROBS} logprobs of prompts"
            )
        generations.append(frontend.start(prompt, params))
    return generations


def _prompt_list(prompt: str | list[Any]) -> list[Any]:
    if not prompt:
        raise HttpError(400, "prompt is empty: it needs at least one token.", param="prompt")
    if isinstance(prompt, str) or not isinstance(prompt[0], str | list):
        return [prompt]
    if len(prompt) > MAX_PROMPTS:
        raise _too_many(f"prompt may list at most {MAX_PROMPTS} prompts, not {len(prompt)}")
    if not all(isinstance(each, str | list) for each in prompt):
        raise HttpError(
            400, "prompt must be text, a list of token ids, or a list of either.", param="prompt"
        )
    return prompt


def _too_many(limit: str) -> HttpError:
    return HttpError(400, f"{limit}. Split it into several requests.", param="prompt")


def _echo(frontend: Frontend, prompt: StartedPrompt, request: fields.Completion) -> str:
    if request.return_token_ids or frontend.pieces is None:  # vLLM then echoes only the ids
        return ""
    return frontend.decode(prompt.token_ids[:]) if prompt.text is None else prompt.text
