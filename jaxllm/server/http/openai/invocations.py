"""POST /invocations, the one route through which SageMaker sends requests."""

from jaxllm.server.endpoint import ParsedRequest, Reply
from jaxllm.server.http.endpoint import Json
from jaxllm.server.http.openai.chat import ChatEndpoint
from jaxllm.server.http.openai.completions import CompletionEndpoint
from jaxllm.server.http.openai.endpoint import OpenAIEndpoint


class InvocationEndpoint(OpenAIEndpoint):
    """A chat completion if the body has messages, and otherwise a completion."""

    def take_fields(self, document: Json) -> ParsedRequest[Reply]:
        kind = CompletionEndpoint if document.get("messages") is None else ChatEndpoint
        return kind(self._service, self._checker).take_fields(document)
