"""POST /tokenize and /detokenize."""

from functools import partial

import msgspec

from jaxllm.frontend import Overflow
from jaxllm.server.endpoint import ParsedRequest
from jaxllm.server.http.endpoint import Json
from jaxllm.server.http.errors import HttpError
from jaxllm.server.http.long_json import encoded_in_parts
from jaxllm.server.http.openai import conversations, fields
from jaxllm.server.service import MAX_DETOKENIZED_IDS, Service


def parse_tokenize(service: Service, document: Json) -> ParsedRequest[bytes]:
    request = fields.take(fields.Tokenize, document)
    work = partial(_tokenize, service, request)
    if document.get("messages") is None:
        fields.refuse_misplaced(document, fields.CHAT_ONLY, "It needs messages.")
        return ParsedRequest(partial(work, fields.take(fields.Text, document)))
    conversation = fields.take(fields.Conversation, document)
    fields.refuse_misplaced(document, ["prompt"], "Send a prompt or messages.")
    return ParsedRequest(partial(work, conversation), conversations.image_urls(conversation))


def parse_detokenize(service: Service, document: Json) -> ParsedRequest[bytes]:
    return ParsedRequest(partial(_detokenize, service, fields.take(fields.Detokenize, document)))


def _tokenize(
    service: Service, request: fields.Tokenize, source: fields.Text | fields.Conversation
) -> bytes:
    service.adapter_for(request.model)
    frontend = service.frontend
    if isinstance(source, fields.Text):
        token_ids = frontend.encode(source.prompt, add_special_tokens=source.add_special_tokens)
    else:
        token_ids = conversations.prompt(service, source, Overflow.KEEP_ALL).token_ids
    names = None
    if request.return_token_strs:
        names = encoded_in_parts(token_ids, frontend.token_names)
    result = {
        "count": len(token_ids),
        "max_model_len": frontend.config.max_model_len,
        "tokens": encoded_in_parts(token_ids),
        "token_strs": names,
    }
    return msgspec.json.encode(result)


def _detokenize(service: Service, request: fields.Detokenize) -> bytes:
    service.adapter_for(request.model)
    if len(request.tokens) > MAX_DETOKENIZED_IDS:
        message = (
            f"tokens may have at most {MAX_DETOKENIZED_IDS} entries; got {len(request.tokens)}."
        )
        raise HttpError(400, message, param="tokens")
    return msgspec.json.encode({"prompt": service.frontend.decode(request.tokens)})
