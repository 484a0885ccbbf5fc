"""The formats, by vLLM's names for --tool-call-parser and --reasoning-parser."""

from jaxllm.frontend.chat.call_ids import new_mistral_id
from jaxllm.frontend.tools import (
    gemma_calls,
    json_calls,
    python_calls,
    sections,
    shapes,
    tagged_calls,
)
from jaxllm.frontend.tools.calls import CallFormat
from jaxllm.frontend.tools.reasoning import ReasoningFormat, ReasoningInContent, ReasoningOnRequest
from jaxllm.frontend.tools.thought_channel import ThoughtChannel

_LLAMA_OPENERS = ("<|python_tag|>", "<|python_start|>")
_LLAMA_CLOSERS = ("<|python_end|>",)
_LLAMA_JSON = CallFormat(
    json_calls.objects,
    _LLAMA_OPENERS,
    _LLAMA_CLOSERS,
    unmarked_starts=("{", "["),
    shapes=shapes.LLAMA_JSON,
)
_GLM = CallFormat(
    tagged_calls.keys_and_values,
    (tagged_calls.OPENER,),
    (tagged_calls.CLOSER,),
    tagged_calls.GLM_MARKERS,
    shapes=shapes.GLM,
    has_bare_names=True,
)
_QWEN_XML = CallFormat(
    tagged_calls.function_with_parameters,
    (tagged_calls.OPENER,),
    (tagged_calls.CLOSER,),
    unmarked_starts=(tagged_calls.FUNCTION,),
    before_name=tagged_calls.FUNCTION,
    shapes=shapes.QWEN_XML,
)
_THINKS_FIRST = ReasoningFormat("<think>", "</think>", opener_is_implied=True)

TOOL_CALL_PARSERS = {
    "deepseek_v3": sections.DEEPSEEK_V3,
    "deepseek_v31": sections.DEEPSEEK_V31,
    "deepseek_v32": CallFormat(
        tagged_calls.dsmls_invocations,
        (tagged_calls.DSML_OPENER,),
        (tagged_calls.DSML_CLOSER,),
        (tagged_calls.DSML,),
        unmarked_starts=(tagged_calls.DSML_INVOKE,),
        has_bare_names=True,
        name_leads=('invoke name="',),  # the text after the special token
        shapes=shapes.DSML,
    ),
    "gemma4": CallFormat(
        gemma_calls.call_with_object,
        (gemma_calls.OPENER,),
        (gemma_calls.CLOSER,),
        (gemma_calls.QUOTE,),
        before_name=gemma_calls.CALL,
    ),
    "glm45": _GLM,
    "glm47": _GLM,
    "hermes": CallFormat(
        json_calls.objects_with_arguments, ("<tool_call>",), ("</tool_call>",), shapes=shapes.HERMES
    ),
    "kimi_k2": sections.KIMI_K2,
    "llama3_json": _LLAMA_JSON,
    "llama4_json": _LLAMA_JSON,
    "llama4_pythonic": CallFormat(
        python_calls.call_list_or_objects,
        _LLAMA_OPENERS,
        _LLAMA_CLOSERS,
        unmarked_starts=("{", "["),
        has_bare_names=True,
    ),
    "minimax_m2": CallFormat(
        tagged_calls.minimaxs_invocations,
        (tagged_calls.MINIMAX_OPENER,),
        (tagged_calls.MINIMAX_CLOSER,),
        unmarked_starts=(tagged_calls.MINIMAX_INVOKE,),
        has_bare_names=True,
        name_leads=(f'{tagged_calls.MINIMAX_INVOKE}"',),
        shapes=shapes.MINIMAX,
    ),
    "mistral": CallFormat(
        json_calls.mistral,
        ("[TOOL_CALLS]",),
        inner_markers=("[CALL_ID]", "[ARGS]"),
        has_bare_names=True,
        new_id=new_mistral_id,
        shapes=shapes.MISTRAL,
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
    "deepseek_v3": ReasoningOnRequest("<think>", "</think>"),
    "gemma4": ThoughtChannel(),
    "glm45": _THINKS_FIRST,
    "glm47": _THINKS_FIRST,
    "kimi_k2": _THINKS_FIRST,
    "minimax_m2": _THINKS_FIRST,
    "minimax_m2_append_think": ReasoningInContent("<think>", "</think>", opener_is_implied=True),
    "mistral": ReasoningOnRequest("[THINK]", "[/THINK]"),
    "nano_v3": _THINKS_FIRST,  # a plugin in vLLM
    "nemotron_v3": _THINKS_FIRST,
    "qwen3": ReasoningFormat("<think>", "</think>"),
}

# What tool_choice "required" makes every model write.
REQUIRED_CALLS = CallFormat(json_calls.objects, unmarked_starts=("[",))
