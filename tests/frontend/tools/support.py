"""Writes answers in each format, and parses them whole or in pieces."""

import json
from itertools import pairwise

from jaxllm import SamplingParams
from jaxllm.frontend.tools import Answer, plan_answers

# ruff: noqa: RUF001 (DeepSeek's markers have full-width bars)


def tool(name, parameters=None):
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


TOOLS = [tool("f"), tool("get-time")]


def planned(parser=None, *, prompt="assistant\n", params=None, tools=TOOLS, **options):
    return plan_answers(
        params or SamplingParams(), prompt, tools=tools, tool_call_parser=parser, **options
    )


def streamed(new_parser, text, cuts, finish_reason="stop"):
    parser = new_parser()
    deltas = [text[start:end] for start, end in pairwise([0, *cuts, len(text)])]
    return [*map(parser.feed, deltas[:-1]), parser.feed(deltas[-1], finish_reason)]


def summary(answer):
    """Return an answer's fields without the call ids, which are random."""
    calls = [(call.name, call.arguments) for call in answer.tool_calls]
    return answer.reasoning, answer.content, calls, answer.finish_reason


def parsed(text, parser=None, finish_reason="stop", **options):
    """Parse a text whole and by character, check that both agree, and return the summary."""
    _, new_parser = planned(parser, **options)
    whole = summary(new_parser().feed(text, finish_reason))
    pieces = streamed(new_parser, text, range(len(text) + 1), finish_reason)
    assert summary(Answer.joined(pieces)) == whole
    return whole


def as_json(value):
    return json.dumps(value, ensure_ascii=False)


def _objects(calls, key):
    return [as_json({"name": name, key: arguments}) for name, arguments in calls]


def _python(calls):
    written = (
        f"{name}({', '.join(f'{key}={value!r}' for key, value in arguments.items())})"
        for name, arguments in calls
    )
    return f"[{', '.join(written)}]"


def _hermes(calls):
    return "\n".join(f"<tool_call>\n{each}\n</tool_call>" for each in _objects(calls, "arguments"))


def _mistral_array(calls):
    entries = [{"name": name, "arguments": given, "id": "a1B2c3D4e"} for name, given in calls]
    return f"[TOOL_CALLS] {as_json(entries)}"


def _mistral(between):
    return lambda calls: "".join(
        f"[TOOL_CALLS]{name}{between}{as_json(arguments)}" for name, arguments in calls
    )


def _llama(before, separator, after=""):
    return lambda calls: before + separator.join(_objects(calls, "parameters")) + after


def _deepseek(write_call, gap):
    def write(calls):
        each = (f"<｜tool▁call▁begin｜>{write_call(*call)}<｜tool▁call▁end｜>" for call in calls)
        return f"<｜tool▁calls▁begin｜>{gap.join(each)}<｜tool▁calls▁end｜>"

    return write


def _kimi(calls):
    each = "".join(
        f"<|tool_call_begin|>functions.{name}:{index}"
        f"<|tool_call_argument_begin|>{as_json(arguments)}<|tool_call_end|>"
        for index, (name, arguments) in enumerate(calls)
    )
    return f"<|tool_calls_section_begin|>{each}<|tool_calls_section_end|>"


# By parser.
SECTION_STYLES = {
    "deepseek_v3": _deepseek(
        lambda name, given: f"function<｜tool▁sep｜>{name}\n```json\n{as_json(given)}\n```", "\n"
    ),
    "deepseek_v31": _deepseek(lambda name, given: f"{name}<｜tool▁sep｜>{as_json(given)}", ""),
    "kimi_k2": _kimi,
}
# By a name for the test: the parser, and how a model writes (name, arguments) pairs for it.
STYLES = {
    "hermes": ("hermes", _hermes),
    "llama3": ("llama3_json", _llama("", "; ")),
    "llama3-tagged": ("llama3_json", _llama("<|python_tag|>", "\n")),
    "llama4-array": ("llama4_json", _llama("[", ", ", "]")),
    "llama4-tagged": ("llama4_json", _llama("<|python_start|>", "", "<|python_end|>")),
    "pythonic": ("pythonic", _python),
    "pythonic-tagged": (
        "llama4_pythonic",
        lambda calls: f"<|python_start|>{_python(calls)}<|python_end|>",
    ),
    "mistral-v3": ("mistral", _mistral_array),
    "mistral-v11": ("mistral", _mistral("[CALL_ID]a1B2c3D4e[ARGS]")),
    "mistral-v13": ("mistral", _mistral("[ARGS]")),
    "mistral-bare": ("mistral", _mistral("")),
    **{parser: (parser, write) for parser, write in SECTION_STYLES.items()},
}


def _glm(gap):
    def write(calls):
        text = ""
        for name, arguments in calls:
            text += f"{gap}<tool_call>{name}{gap}"
            for key, value in arguments.items():
                value = value if isinstance(value, str) else as_json(value)
                text += f"<arg_key>{key}</arg_key>{gap}<arg_value>{value}</arg_value>{gap}"
            text += "</tool_call>"
        return text

    return write


def _qwen(gap, scalar):
    def write(calls):
        text = ""
        for name, arguments in calls:
            text += f"{gap}<tool_call>{gap}<function={name}>{gap}"
            for key, value in arguments.items():
                if not isinstance(value, str):
                    value = as_json(value) if isinstance(value, dict | list) else scalar(value)
                text += f"<parameter={key}>\n{value}\n</parameter>{gap}"
            text += f"</function>{gap}</tool_call>"
        return text

    return write


def _invocations(block, mark):
    def write(calls):
        text = ""
        for name, arguments in calls:
            text += f'<{mark}invoke name="{name}">\n'
            for key, value in arguments.items():
                is_string = isinstance(value, str)
                text += f'<{mark}parameter name="{key}"'
                text += f' string="{as_json(is_string)}">' if mark else ">"
                text += f"{value if is_string else as_json(value)}</{mark}parameter>\n"
            text += f"</{mark}invoke>\n"
        return f"<{mark}{block}>\n{text}</{mark}{block}>"

    return write


def _gemmas_value(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_gemmas_value(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(_gemmas_value, value))}]"
    return f'<|"|>{value}<|"|>' if isinstance(value, str) else as_json(value)


def _gemma(calls):
    return "".join(f"<|tool_call>call:{n}{_gemmas_value(each)}<tool_call|>" for n, each in calls)


# By parser. These are apart from the others, since they are not JSON and are typed by a schema.
TAGGED_STYLES = {
    "glm45": _glm("\n"),
    "glm47": _glm(""),
    "minimax_m2": _invocations("minimax:tool_call", ""),
    "qwen3_coder": _qwen("\n", str),
    "qwen3_xml": _qwen("", as_json),
}
TYPED_STYLES = TAGGED_STYLES | {
    "gemma4": _gemma,
    "deepseek_v32": _invocations("function_calls", "｜DSML｜"),
}
