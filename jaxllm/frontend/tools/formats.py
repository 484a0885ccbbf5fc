"""The formats, by vLLM's names for --tool-call-parser and --reasoning-parser."""

from jaxllm.frontend.chat.call_ids import new_mistral_id
from jaxllm.frontend.tools import gemma_calls, json_calls, python_calls, tagged_calls
from jaxllm.frontend.tools.calls import CallFormat
from jaxllm.frontend.tools.reasoning import ReasoningFormat
from jaxllm.frontend.tools.thought_channel import ThoughtChannel

_LLAMA_OPENERS = ("<|python_tag|>", "<|python_start|>")
_LLAMA_CLOSERS = ("<|python_end|>",)
_LLAMA_JSON = CallFormat(
    json_calls.objects, _LLAMA_OPENERS, _LLAMA_CLOSERS, unmarked_starts=("{", "[")
)
_GLM = CallFormat(
    tagged_calls.keys_and_values,
    (tagged_calls.OPENER,),
    (tagged_calls.CLOSER,),
    tagged_calls.GLM_MARKERS,
    has_bare_names=True,
)
_QWEN_XML = CallFormat(
    tagged_calls.function_with_parameters,
    (tagged_calls.OPENER,),
    (tagged_calls.CLOSER,),
    unmarked_starts=(tagged_calls.FUNCTION,),
    before_name=tagged_calls.FUNCTION,
)
_THINKS_FIRST = ReasoningFormat("<think>", "</think>", opener_is_implied=True)

TOOL_CALL_PARSERS = {
    "gemma4": CallFormat(
        gemma_calls.call_with_object,
        (gemma_calls.OPENER,),
        (gemma_calls.CLOSER,),
        (gemma_calls.QUOTE,),
        before_name=gemma_calls.CALL,
    ),
    "glm45": _GLM,
    "glm47": _GLM,
    "hermes": CallFormat(json_calls.objects_with_arguments, ("<tool_call>",), ("</tool_call>",)),
    "llama3_json": _LLAMA_JSON,
    "llama4_json": _LLAMA_JSON,
    "llama4_pythonic": CallFormat(
        python_calls.call_list_or_objects,
        _LLAMA_OPENERS,
        _LLAMA_CLOSERS,
        unmarked_starts=("{", "["),
        has_bare_names=True,
    ),
    "mistral": CallFormat(
        json_calls.mistral,
        ("[TOOL_CALLS]",),
        inner_markers=("[CALL_ID]", "[ARGS]"),
        has_bare_names=True,
        new_id=new_mistral_id,
    ),
    "pythonic": CallFormat(
        python_calls.call_list,
        _LLAMA_OPENERS,
        _LLAMA_CLOSERS,
        unmarked_starts=("[",),
        has_bare_names=True,
    ),
    "qwen3_coder": _QWEN_XML,
    "qwen3_xml": _QWEN_XML,
}

REASONING_PARSERS = {
    "deepseek_r1": _THINKS_FIRST,
    "gemma4": ThoughtChannel(),
    "glm45": _THINKS_FIRST,
    "glm47": _THINKS_FIRST,
    "qwen3": ReasoningFormat("<think>", "</think>"),
}

# What tool_choice "required" makes every model write.
REQUIRED_CALLS = CallFormat(json_calls.objects, unmarked_starts=("[",))
