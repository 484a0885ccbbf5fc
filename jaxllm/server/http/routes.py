"""Each route: reads its request, and hands it to the service."""

import time
import uuid
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple

import msgspec
from aiohttp import web

import jaxllm
from jaxllm.frontend.off_loop import lanes_for
from jaxllm.server import metrics
from jaxllm.server.admission import Admitted
from jaxllm.server.http import conversations, fields, models, settings, tokens
from jaxllm.server.http.body import Body, Room
from jaxllm.server.http.chat import ChatReply
from jaxllm.server.http.completions import CompletionReply
from jaxllm.server.http.errors import HttpError
from jaxllm.server.http.reply import Json, Reply
from jaxllm.server.http.sending import Sender
from jaxllm.server.service import Service

REQUEST_ID = web.RequestKey("request_id", str)
MAX_REQUEST_ID_CHARACTERS = 256  # every chunk repeats it
_OF_A_CHAT = ("messages", "tools", "documents", "top_logprobs")


class _Work[T](NamedTuple):
    """What is left to do off the event loop, once a request's fields have been read."""

    run: Callable[[], T]
    image_urls: Sequence[str] = ()
    has_grammar: bool = False
    cache_salt: object = None

    async def prepare(self, admitted: Admitted, request: web.Request) -> T:
        lanes = lanes_for(request.content.total_bytes, self.image_urls, self.has_grammar)
        authorization = request.headers.get("Authorization")
        return await admitted.prepare(self.run, lanes, authorization, self.cache_salt)


class Routes:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._room = Room()
        self._unknown_fields = fields.UnknownFields()
        self._started = int(time.time())

    def under(self, prefix: str) -> list[web.RouteDef]:
        return [
            web.post(f"{prefix}/v1/completions", self._completions),
            web.post(f"{prefix}/v1/chat/completions", self._chat),
            web.get(f"{prefix}/v1/models", self._models),
            web.get(f"{prefix}/v1/models/{{name:.+}}", self._model),
            web.post(f"{prefix}/v1/load_lora_adapter", self._load_adapter),
            web.post(f"{prefix}/v1/unload_lora_adapter", self._unload_adapter),
            web.post(f"{prefix}/tokenize", self._tokenize),
            web.post(f"{prefix}/detokenize", self._detokenize),
            web.get(f"{prefix}/version", self._version),
            web.get(f"{prefix}/health", self._health),
            web.get(f"{prefix}/metrics", self._metrics),
        ]

    def needs_no_key(self, handler: object) -> bool:
        return handler in (self._health, self._metrics)

    async def _completions(self, request: web.Request) -> web.StreamResponse:
        def read(document: Json) -> _Work[Reply]:
            asked = fields.take(fields.Completion, document)
            fields.refuse_misplaced(document, _OF_A_CHAT, "It is for /v1/chat/completions.")
            asked.max_tokens = settings.named_max_tokens(asked)
            reply = partial(CompletionReply, self._service, asked)
            return _Work(reply, (), settings.may_be_constrained(asked), asked.cache_salt)

        return await self._generate(request, read)

    async def _chat(self, request: web.Request) -> web.StreamResponse:
        def read(document: Json) -> _Work[Reply]:
            asked = fields.take(fields.Chat, document)
            conversation = fields.take(fields.Conversation, document)
            fields.refuse_misplaced(document, ["prompt"], "Put it in messages.")
            return _Work(
                partial(ChatReply, self._service, asked, conversation),
                conversations.image_urls(conversation),
                settings.may_be_constrained(asked) or bool(conversation.tools),
                asked.cache_salt,
            )

        return await self._generate(request, read)

    async def _tokenize(self, request: web.Request) -> web.Response:
        def read(document: Json) -> _Work[Json]:
            asked = fields.take(fields.Tokenize, document)
            work = partial(tokens.tokenize, self._service, asked)
            if document.get("messages") is None:
                fields.refuse_misplaced(document, _OF_A_CHAT, "It needs messages.")
                return _Work(partial(work, fields.take(fields.Text, document)))
            conversation = fields.take(fields.Conversation, document)
            fields.refuse_misplaced(document, ["prompt"], "Send a prompt or messages.")
            return _Work(partial(work, conversation), conversations.image_urls(conversation))

        return await self._compute(request, read)

    async def _detokenize(self, request: web.Request) -> web.Response:
        def read(document: Json) -> _Work[Json]:
            asked = fields.take(fields.Detokenize, document)
            return _Work(partial(tokens.detokenize, self._service, asked))

        return await self._compute(request, read)

    async def _models(self, request: web.Request) -> web.Response:
        self._service.check_ready()
        return _json(models.listing(self._service, created=self._started))

    async def _model(self, request: web.Request) -> web.Response:
        self._service.check_ready()
        name = request.match_info["name"]
        return _json(models.named(self._service, name, created=self._started))

    async def _load_adapter(self, request: web.Request) -> web.Response:
        with closing(Body(self._room)) as body:
            asked = await self._read(request, body, partial(fields.take, fields.LoadAdapter))
        name = asked.lora_name
        await self._service.adapters.load(name, asked.lora_path, replace=asked.load_inplace)
        return web.Response(text=f"Success: LoRA adapter '{name}' added successfully.")

    async def _unload_adapter(self, request: web.Request) -> web.Response:
        with closing(Body(self._room)) as body:
            asked = await self._read(request, body, partial(fields.take, fields.UnloadAdapter))
        self._service.adapters.unload(asked.lora_name)
        return web.Response(text=f"Success: LoRA adapter '{asked.lora_name}' removed successfully.")

    async def _version(self, request: web.Request) -> web.Response:
        return _json({"version": jaxllm.__version__})

    async def _health(self, request: web.Request) -> web.Response:
        self._service.check_ready()
        return web.Response()

    async def _metrics(self, request: web.Request) -> web.Response:
        text = await self._service.metrics_text()
        return web.Response(body=text, headers={"Content-Type": metrics.CONTENT_TYPE})

    async def _generate(
        self, request: web.Request, read: Callable[[Json], _Work[Reply]]
    ) -> web.StreamResponse:
        def identified(document: Json) -> tuple[str, _Work[Reply]]:
            fields.refuse_misnamed(document)
            document["request_id"] = request[REQUEST_ID] = _request_id(request, document)
            return request[REQUEST_ID], read(document)

        sender = Sender(request)
        try:
            # A full queue refuses before the body is read, yet a slow upload holds no place in it.
            async with self._service.admit():
                pass
            with closing(Body(self._room)) as body:
                request_id, work = await self._read(request, body, identified)
                async with self._service.admit(request_id) as admitted:
                    reply = await work.prepare(admitted, request)
                    del work
                    body.close()
                    return await sender.send(admitted, reply)
        except Exception as error:
            return await sender.fail(error)

    async def _compute(
        self, request: web.Request, read: Callable[[Json], _Work[Json]]
    ) -> web.Response:
        with closing(Body(self._room)) as body:
            work = await self._read(request, body, read)
            async with self._service.admit() as admitted:
                encoded = _Work(lambda: _json(work.run()), work.image_urls)
                return await encoded.prepare(admitted, request)

    async def _read[T](self, request: web.Request, body: Body, take: Callable[[Json], T]) -> T:
        def checked(document: Json) -> T:
            fields.refuse_unsupported(document)
            taken = take(document)
            self._unknown_fields.log_once(document)
            return taken

        self._service.check_ready()
        await body.read(request)
        return await body.parse(checked)


def _request_id(request: web.Request, document: Json) -> str:
    given = request.headers.get("X-Request-Id") or document.get("request_id") or uuid.uuid4().hex
    if not (type(given) is str and len(given) <= MAX_REQUEST_ID_CHARACTERS and given.isprintable()):
        raise HttpError(
            400,
            f"request_id and X-Request-Id must be at most {MAX_REQUEST_ID_CHARACTERS} printable "
            "characters.",
            param="request_id",
        )
    return given


def _json(document: Any) -> web.Response:
    return web.Response(body=msgspec.json.encode(document), content_type="application/json")
