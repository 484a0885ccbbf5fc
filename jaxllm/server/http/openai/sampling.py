"""The sampling parameters and prompt limits of completions and chat completions."""

import reprlib
from itertools import chain
from typing import Any

from jaxllm.config.engine import EngineConfig
from jaxllm.frontend import Frontend, Prompt
from jaxllm.server.http.errors import HttpError
from jaxllm.server.http.openai import fields
from jaxllm.server.truncation import truncate
from jaxllm.types import checks
from jaxllm.types.errors import RequestError
from jaxllm.types.sampling import SamplingParams
from jaxllm.types.structured import StructuredOutputsParams, json_document

_GUIDED = ("json", "regex", "choice", "grammar", "whitespace_pattern")


def sampling_params(frontend: Frontend, request: fields.Generate, **own: Any) -> SamplingParams:
    """Build SamplingParams from the request, the endpoint's `own` and the model's defaults."""
    if request.stream and request.prompt_logprobs:
        raise HttpError(
            400,
            "prompt_logprobs cannot be streamed. Leave out stream, or use echo with logprobs on "
            "/v1/completions.",
            param="prompt_logprobs",
        )
    if not request.stream and request.stream_options not in (None, fields.StreamOptions()):
        raise HttpError(400, "stream_options needs stream to be true.", param="stream_options")
    given = {name: getattr(request, name) for name in fields.Sampling.__struct_fields__}
    given |= own | {"stop": _stops(request), "structured_outputs": _constraint(request)}
    given = {name: value for name, value in given.items() if value is not None}
    default = frontend.config.sampling_defaults.get("max_tokens")
    given["max_tokens"] = frontend.config.capped(given.get("max_tokens", default))
    return frontend.default_sampling_params(**given)


def named_max_tokens(request: fields.Generate) -> int | None:
    if request.max_completion_tokens is None:
        return request.max_tokens
    return checks.integer("max_completion_tokens", request.max_completion_tokens, 1)


def fit_prompt(
    prompt: Prompt, request: fields.Generate, max_tokens: int | None, config: EngineConfig
) -> Prompt:
    """Truncate the prompt as asked, and refuse it if it leaves no room for `max_tokens`."""
    new_tokens = config.capped(max_tokens or 1) or 1
    max_model_len = config.max_model_len
    room = max_model_len - new_tokens
    if request.truncate_prompt_tokens is not None and room > 0:
        kept = checks.integer("truncate_prompt_tokens", request.truncate_prompt_tokens, -1, room)
        keep_first = request.truncation_side == "right"
        try:
            prompt = truncate(prompt, room if kept == -1 else kept, keep_first=keep_first)
        except RequestError as error:
            raise HttpError(400, str(error), param="truncate_prompt_tokens") from None
    if (length := len(prompt.token_ids)) > room:
        # Libraries recognize this error by its first words, which are OpenAI's.
        raise HttpError(
            400,
            f"This model's maximum context length is {max_model_len} tokens, but the prompt has "
            f"{length} and the answer needs {new_tokens}. Shorten the prompt, lower "
            "max_tokens or raise --max-model-len.",
            param="input_tokens",
        )
    return prompt


def _stops(request: fields.Generate) -> list[str] | None:
    """Return the stop strings, without the empty ones that forms send for a blank setting."""
    given = [request.stop] if isinstance(request.stop, str) else request.stop or []
    return list(filter(None, given)) or None


def may_be_constrained(request: fields.Generate) -> bool:
    guided = [getattr(request, f"guided_{name}") for name in _GUIDED]
    is_text = request.response_format in (None, {"type": "text"})
    return not is_text or any(each is not None for each in (request.structured_outputs, *guided))


def _constraint(request: fields.Generate) -> StructuredOutputsParams | None:
    guided = {name: getattr(request, f"guided_{name}") for name in _GUIDED}
    sources = [guided, request.structured_outputs or {}]
    response_format = None if request.response_format == {} else request.response_format
    if formatted := StructuredOutputsParams.from_response_format(response_format):
        sources.append({name: each for name, each in vars(formatted).items() if each or each == {}})
    given: dict[str, Any] = {}
    for name, value in chain.from_iterable(source.items() for source in sources):
        if value is not None and _normalized(name, given.setdefault(name, value)) != _normalized(
            name, value
        ):
            raise RequestError(
                f"The request has two different constraints of the kind {reprlib.repr(name)}. Keep "
                "one of response_format, structured_outputs and the guided_ fields."
            )
    return StructuredOutputsParams.of(given) if given else None


def _normalized(name: str, value: Any) -> Any:
    """Return a constraint in comparable form: a schema may come as text or as an object."""
    return json_document(name, value) if name == "json" and isinstance(value, str) else value
