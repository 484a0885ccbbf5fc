"""POST /tokenize and /detokenize."""

from jaxllm.frontend import Overflow
from jaxllm.server.http import conversations, fields
from jaxllm.server.http.errors import HttpError
from jaxllm.server.http.long_json import encoded_in_parts
from jaxllm.server.http.reply import Json
from jaxllm.server.service import MAX_DETOKENIZED_IDS, Service


def tokenize(
    service: Service, asked: fields.Tokenize, source: fields.Text | fields.Conversation
) -> Json:
    service.adapter_for(asked.model)
    frontend = service.frontend
    if isinstance(source, fields.Text):
        token_ids = frontend.encode(source.prompt, add_special_tokens=source.add_special_tokens)
    else:
        token_ids = conversations.prompt(service, source, Overflow.KEEP_ALL).token_ids
    names = None
    if asked.return_token_strs:
        names = encoded_in_parts(token_ids, frontend.token_names)
    return {
        "count": len(token_ids),
        "max_model_len": frontend.config.max_model_len,
        "tokens": encoded_in_parts(token_ids),
        "token_strs": names,
    }


def detokenize(service: Service, asked: fields.Detokenize) -> Json:
    service.adapter_for(asked.model)
    if len(asked.tokens) > MAX_DETOKENIZED_IDS:
        message = f"tokens may have at most {MAX_DETOKENIZED_IDS} entries; got {len(asked.tokens)}."
        raise HttpError(400, message, param="tokens")
    return {"prompt": service.frontend.decode(asked.tokens)}
