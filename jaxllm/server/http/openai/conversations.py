"""Renders a request's messages as a prompt, for chat completions and /tokenize."""

from itertools import islice
from typing import Any

from jaxllm.frontend import Overflow, Prompt
from jaxllm.frontend.chat.messages import MAX_MESSAGES, image_key
from jaxllm.server import chats
from jaxllm.server.http.errors import HttpError
from jaxllm.server.http.openai.fields import Conversation
from jaxllm.server.service import Service


def image_urls(conversation: Conversation) -> list[str]:
    """Return the URL of each image. Refuses `image_pil`, which is for Python callers."""
    urls = []
    for message in islice(conversation.messages, MAX_MESSAGES):
        content = message.get("content") if isinstance(message, dict) else None
        for part in content if isinstance(content, list) else ():
            key = image_key(part)
            if key == "image_pil":
                raise HttpError(400, "image_pil is for Python. Use image_url.", param="messages")
            if key is not None:
                given = part.get(key)
                url = given.get("url") if isinstance(given, dict) else given
                urls.append(url if isinstance(url, str) else "")
    return urls


def prompt(
    service: Service, conversation: Conversation, overflow: Overflow = Overflow.KEEP_ALL
) -> Prompt:
    if conversation.chat_template:
        raise HttpError(
            400,
            "A request may not bring a chat_template, which is a program. Give it to the server "
            "with --chat-template.",
            param="chat_template",
        )
    rendered = chats.render(
        service.frontend,
        service.options,
        conversation.messages,
        add_generation_prompt=conversation.add_generation_prompt,
        continue_final_message=conversation.continue_final_message,
        tools=conversation.tools,
        variables=_variables(conversation),
        mm_processor_kwargs=conversation.mm_processor_kwargs,
        overflow=overflow,
    )
    if not conversation.add_special_tokens:
        return rendered
    if rendered.tiles:
        message = "add_special_tokens does not work with images. Leave it to the chat template."
        raise HttpError(400, message, param="add_special_tokens")
    return service.frontend.with_special_tokens(rendered)


def _variables(conversation: Conversation) -> dict[str, Any]:
    given = conversation.chat_template_kwargs
    variables = {name: value for name, value in given.items() if value is not None}
    if conversation.enable_thinking is not None:
        variables.setdefault("enable_thinking", conversation.enable_thinking)
    if conversation.documents is not None:
        variables["documents"] = conversation.documents
    if (effort := conversation.reasoning_effort) is not None:
        variables["reasoning_effort"] = effort
        variables.setdefault("enable_thinking", effort != "none")
    return variables
