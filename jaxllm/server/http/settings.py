"""What completions and chats share: their sampling settings, and how a prompt must fit."""

import reprlib
from itertools import chain
from typing import Any

from jaxllm.config.engine import EngineConfig
from jaxllm.frontend import Frontend, Prompt
from jaxllm.server.http import fields
from jaxllm.server.http.errors import HttpError
from jaxllm.server.truncation import truncated
from jaxllm.types import checks
from jaxllm.types.errors import RequestError
from jaxllm.types.sampling import SamplingParams
from jaxllm.types.structured import StructuredOutputsParams, json_document

_GUIDED = ("json", "regex", "choice", "grammar", "whitespace_pattern")


def sampling_params(frontend: Frontend, asked: fields.Generate, **own: Any) -> SamplingParams:
    """What is not given comes from the model's generation config. `own` is for a route to add."""
    if asked.stream and asked.prompt_logprobs:
        raise HttpError(
            400,
            "prompt_logprobs cannot be streamed. Leave out stream, or use echo with logprobs on "
            "/v1/completions.",
            param="prompt_logprobs",
        )
    if not asked.stream and asked.stream_options not in (None, fields.StreamOptions()):
        raise HttpError(400, "stream_options needs stream to be true.", param="stream_options")
    given = {name: getattr(asked, name) for name in fields.Sampling.__struct_fields__}
    given |= own | {"stop": _stops(asked), "structured_outputs": _constraint(asked)}
    given = {name: value for name, value in given.items() if value is not None}
    default = frontend.config.sampling_defaults.get("max_tokens")
    given["max_tokens"] = frontend.config.capped(given.get("max_tokens", default))
    return frontend.default_sampling_params(**given)


def named_max_tokens(asked: fields.Generate) -> int | None:
    if asked.max_completion_tokens is None:
        return asked.max_tokens
    return checks.integer("max_completion_tokens", asked.max_completion_tokens, 1)


def fitted(
    prompt: Prompt, asked: fields.Generate, max_tokens: int | None, config: EngineConfig
) -> Prompt:
    """The prompt, cut as asked. It must leave room for the `max_tokens` that the request names."""
    new_tokens = config.capped(max_tokens or 1) or 1
    max_model_len = config.max_model_len
    room = max_model_len - new_tokens
    if asked.truncate_prompt_tokens is not None and room > 0:
        kept = checks.integer("truncate_prompt_tokens", asked.truncate_prompt_tokens, -1, room)
        keep_first = asked.truncation_side == "right"
        try:
            prompt = truncated(prompt, room if kept == -1 else kept, keep_first=keep_first)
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


def _stops(asked: fields.Generate) -> list[str] | None:
    """Forms and config files send an empty string for a setting that is left blank."""
    given = [asked.stop] if isinstance(asked.stop, str) else asked.stop or []
    return list(filter(None, given)) or None


def may_be_constrained(asked: fields.Generate) -> bool:
    guided = [getattr(asked, f"guided_{name}") for name in _GUIDED]
    is_text = asked.response_format in (None, {"type": "text"})
    return not is_text or any(each is not None for each in (asked.structured_outputs, *guided))


def _constraint(asked: fields.Generate) -> StructuredOutputsParams | None:
    guided = {name: getattr(asked, f"guided_{name}") for name in _GUIDED}
    sources = [guided, asked.structured_outputs or {}]
    response_format = None if asked.response_format == {} else asked.response_format
    if formatted := StructuredOutputsParams.from_response_format(response_format):
        sources.append({name: each for name, each in vars(formatted).items() if each or each == {}})
    given: dict[str, Any] = {}
    for name, value in chain.from_iterable(source.items() for source in sources):
        if value is not None and _as_meant(name, given.setdefault(name, value)) != _as_meant(
            name, value
        ):
            raise RequestError(
                f"The request has two different constraints of the kind {reprlib.repr(name)}. Keep "
                "one of response_format, structured_outputs and the guided_ fields."
            )
    return StructuredOutputsParams.of(given) if given else None


def _as_meant(name: str, value: Any) -> Any:
    """A schema may come as text or as an object."""
    return json_document(name, value) if name == "json" and isinstance(value, str) else value
