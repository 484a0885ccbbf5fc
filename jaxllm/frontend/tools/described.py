"""A request's tools, for a chat format that writes them itself."""

from typing import Any

from jaxllm.frontend.chat.template import tool_schema
from jaxllm.frontend.tools.definitions import checked_tools
from jaxllm.types.errors import RequestError


def described_tools(tools: Any) -> list[Any]:
    """Return checked tools in OpenAI's form. A Python caller may give functions."""
    if isinstance(tools, list | tuple):
        try:
            tools = [tool_schema(tool) if callable(tool) else tool for tool in tools]
        except Exception as error:  # transformers has several, for hints and for docstrings
            raise RequestError(f"A function in tools cannot be described: {error}") from error
    checked_tools(tools)
    return list(tools or ())
