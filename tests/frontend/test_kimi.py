"""Kimi's tokenizer against tiktoken, and what its chat templates are given."""

import json
import random
import shutil
from base64 import b64encode

import pytest
import tiktoken

from jaxllm import ConfigError
from jaxllm.frontend.chat.typescript import declarations
from jaxllm.frontend.tokenizer.kimi import _PATTERN
from tests.frontend.support import frontend_of
from tests.frontend.tools.support import tool
from tests.server.reciter import write_model
from tests.tiny_fp8 import alter_config

SCRAPS = [*"aAbBéÉ你好の1٣ \n\r\t.'🦒\u0301\u3000", "'s", "'LL", "<think>", "[EOS]", "  ", "1234"]
NAMED = {0: "[BOS]", 1: "[EOS]", 7: "<think>", 8: "<|tool_call_argument_begin|>", 255: "[PAD]"}
TEMPLATE = (
    "{% if tools_ts_str %}{{ tools_ts_str }}{% elif tools %}{{ tools | tojson }}{% endif %}"
    "{% for message in messages %}[{{ message.tool_call_id }}|{{ message.content }}"
    "{% for call in message.tool_calls %}{{ call.id }}<|tool_call_argument_begin|>"
    "{{ call.function.arguments | tojson }}{% endfor %}]{% endfor %}"
)


def random_text(rng):
    return "".join(rng.choices(SCRAPS, k=rng.randrange(30)))


@pytest.fixture(scope="module")
def ranks():
    """Merges of pieces from random texts, with no regard for the split pattern."""
    rng, ranks = random.Random(0), {bytes([byte]): byte for byte in range(256)}
    while len(ranks) < 1200:
        text = random_text(rng).encode()[: rng.randint(2, 8)].rstrip(b"]>")  # no added token
        if any(text[:cut] in ranks and text[cut:] in ranks for cut in range(len(text))):
            ranks.setdefault(text, len(ranks))
    return ranks


@pytest.fixture(scope="module")
def folder(tmp_path_factory, ranks):
    """As Kimi K2 is published, with code that must not run."""
    folder = write_model(tmp_path_factory.mktemp("model"))
    (folder / "tokenizer.json").unlink()
    lines = (b"%s %d\n" % (b64encode(token), rank) for token, rank in ranks.items())
    (folder / "tiktoken.model").write_bytes(b"".join(lines))
    (folder / "tokenization_kimi.py").write_text("raise SystemExit")
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    settings = {
        "tokenizer_class": "TikTokenTokenizer",
        "auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
        "added_tokens_decoder": {
            len(ranks) + offset: {"content": name, "special": name[0] == "[", "normalized": False}
            for offset, name in NAMED.items()
        },
        "additional_special_tokens": ["[EOS]"],
        **{f"{role}_token": f"[{role.upper()}]" for role in ("bos", "eos", "pad")},
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    alter_config(folder, lambda values: values.update(vocab_size=len(ranks) + 256))
    return folder


@pytest.fixture(scope="module")
def frontend(folder):
    return frontend_of(folder, trust_remote_code=True)


def test_ids_are_those_of_tiktoken(frontend, ranks):
    special = {name: len(ranks) + offset for offset, name in NAMED.items()}
    reference = tiktoken.Encoding(
        "kimi", pat_str=_PATTERN, mergeable_ranks=ranks, special_tokens=special
    )
    rng, tokenizer = random.Random(1), frontend.tokenizer
    for text in (random_text(rng) for _ in range(1000)):
        token_ids = tokenizer.encode(text, add_special_tokens=True)
        assert token_ids == reference.encode(text, allowed_special="all"), text
        assert tokenizer.decode(token_ids) == text
    assert tokenizer.eos_token_id == special["[EOS]"]
    ended = [special["<think>"], special["[EOS]"]]
    assert tokenizer.decode(ended, skip_special_tokens=True) == "<think>"


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("tiktoken.model", "IQ== 0\nIg==", "tiktoken.model is damaged"),
        ("tokenizer_config.json", "{}", "is not Kimi's"),
    ],
)
def test_other_tiktoken_files_are_refused(folder, tmp_path, name, text, message):
    (shutil.copytree(folder, tmp_path / "model") / name).write_text(text)
    with pytest.raises(ConfigError, match=message):
        frontend_of(tmp_path / "model")


def test_the_template_gets_ids_that_name_their_functions(frontend):
    def turn(*ids):
        calls = [{"id": each, "function": {"name": "f", "arguments": "{}"}} for each in ids]
        results = [{"role": "tool", "tool_call_id": each, "content": "r"} for each in ids[::-1]]
        return [{"role": "assistant", "tool_calls": calls}, *results]

    chat = [{"role": "user", "content": "a"}, *turn("x", "y"), *turn("x", "functions.f:9")]
    text = frontend.render_chat(chat).text
    assert [part[0] for part in text.split("functions.f:")[1:]] == list("01102992")


def test_tools_are_typescript_or_else_sorted_json(frontend):
    def shown(schema):
        tools = [tool("f", {"type": "object", "properties": {"a": schema}})]
        return frontend.render_chat([{"role": "user", "content": ""}], tools=tools).text

    assert "type f = (_: {\n  a?: string\n}) => any;" in shown({"type": "string"})
    assert '{"properties": {"a": {"oneOf": []}}, "type": "object"}' in shown({"oneOf": []})


def test_declarations_show_descriptions_limits_defaults_and_definitions():
    properties = {
        "a": {"type": "array", "items": {"type": "integer", "minimum": 1}},
        "b": {"anyOf": [{"$ref": "#/$defs/B"}, {"enum": ["x", 1]}], "description": "One\ntwo"},
        "c": {"type": ["boolean", "null"], "default": True},
    }
    parameters = {"properties": properties, "required": ["b"], "additionalProperties": False}
    function = {"name": "f", "description": "Does.", "parameters": parameters}
    parameters["$defs"] = {"B": {"type": "object"}}
    assert declarations([{"function": function}]).splitlines()[3:] == [
        *("namespace functions {", "interface B {}", "// Does.", "type f = (_: {"),
        *("  // One", "  // two", '  b: B | "x" | 1,'),
        *("  a?: Array<", "    // minimum: 1", "    number", "  >,"),
        *("  // Default: True", "  c?: boolean | null,", "  [k: string]: never", "}) => any;", "}"),
    ]
