"""POST /invocations, the one route through which SageMaker sends requests."""

from jaxllm.server.endpoint import ParsedRequest, Reply
from jaxllm.server.http.endpoint import Json
from jaxllm.server.http.openai import pooling
from jaxllm.server.http.openai.chat import ChatEndpoint
from jaxllm.server.http.openai.completions import CompletionEndpoint
from jaxllm.server.http.openai.endpoint import OpenAIEndpoint


class InvocationEndpoint(OpenAIEndpoint):
    """Whichever endpoint suits the model's task and the body's fields."""

    def take_fields(self, document: Json) -> ParsedRequest[Reply]:
        return self._kind(document)(self._service, self._checker).take_fields(document)

    def _kind(self, document: Json) -> type[OpenAIEndpoint]:
        is_chat, config = document.get("messages") is not None, self._service.frontend.config
        if config.pooling is None:
            return ChatEndpoint if is_chat else CompletionEndpoint
        if not is_chat and document.get("input") is None:
            return (
                pooling.ScoreEndpoint if document.get("query") is None else pooling.RerankEndpoint
            )
        embeds = config.pooling.task == "embed"
        return pooling.EmbeddingEndpoint if embeds else pooling.ClassificationEndpoint
