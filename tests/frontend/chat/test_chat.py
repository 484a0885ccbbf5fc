import copy
import json
import os

import pytest

from jaxllm import ConfigError, RequestError
from jaxllm.frontend.chat.messages import MAX_MESSAGES
from tests.frontend.support import frontend_of

HELLO = [{"role": "user", "content": "Hello"}]
PLAIN = "{% for m in messages %}{{ m.role }}: {{ m.content }};{% endfor %}"
TOOL = {"type": "function", "function": {"name": "température", "description": "<b>"}}


def user(content):
    return [{"role": "user", "content": content}]


def test_a_conversation_gets_the_ids_that_transformers_gives(smol, smol_frontend):
    from transformers import AutoTokenizer

    reference = AutoTokenizer.from_pretrained(smol)
    messages = [*user("{{ 1 + 1 }} 🦒"), {"role": "assistant", "content": "It is"}]
    for options in (
        {"add_generation_prompt": True},
        {"add_generation_prompt": False},
        {"add_generation_prompt": False, "continue_final_message": True},
    ):
        expected = reference.apply_chat_template(messages, return_dict=False, **options)
        assert smol_frontend.render_chat(messages, **options).token_ids == expected


def test_content_reaches_a_template_in_the_form_that_it_reads(tiny_frontend):
    def rendered(content, template, **options):
        return tiny_frontend.render_chat(user(content), chat_template=template, **options).text

    parts = [{"type": "text", "text": "a"}, "b"]
    looping = (
        "{% for m in messages %}{% for p in m['content'] %}[{{ p.text }}]{% endfor %}{% endfor %}"
    )
    assert rendered(parts, PLAIN) == "user: a\nb;"
    assert rendered(None, PLAIN) == "user: ;"
    assert rendered(parts, looping) == "[a][b]"
    assert rendered("ab", looping) == "[ab]"
    indexing = "{{ messages[0].content[0].text }}"
    assert rendered("ab", indexing, chat_template_content_format="openai") == "ab"


def test_developer_is_system_unless_the_template_knows_it(tiny_frontend):
    messages = [{"role": "developer", "content": "a"}]
    knowing = PLAIN + "{% if messages[0].role == 'developer' %}!{% endif %}"
    assert tiny_frontend.render_chat(messages, chat_template=PLAIN).text == "system: a;"
    assert tiny_frontend.render_chat(messages, chat_template=knowing).text == "developer: a;!"


def test_tools_calls_and_extras_reach_the_template(tiny_frontend):
    call = {"type": "function", "function": {"name": "f", "arguments": '{"city": "Oslo"}'}}
    messages = [
        {"role": "assistant", "content": "a", "tool_calls": None},
        {"role": "assistant", "tool_calls": [call]},
    ]
    before = copy.deepcopy(messages)
    prompt = tiny_frontend.render_chat(
        messages,
        tools=[TOOL],
        chat_template_kwargs={"enable_thinking": False},
        chat_template="{{ tools[0].function | tojson }} {{ 'tool_calls' in messages[0] }} "
        "{{ messages[1].tool_calls[0].function.arguments.city }} {{ enable_thinking }}",
    )
    assert prompt.text == '{"name": "température", "description": "<b>"} False Oslo False'
    assert messages == before


@pytest.mark.parametrize(
    "arguments", ['{"city": "Os', "{city}", "[1]", '"a"', '{"a": "\\ud83e"}', "[" * 9999], ids=len
)
def test_arguments_that_a_model_botched_reach_the_template(tiny_frontend, arguments):
    call = {"function": {"name": "f", "arguments": arguments}}
    prompt = tiny_frontend.render_chat(
        [{"role": "assistant", "tool_calls": [call]}],
        chat_template="{% for key, value in messages[0].tool_calls[0].function.arguments | items %}"
        "{{ key }}={{ value }}{% endfor %}",
    )
    assert prompt.text == f"unparsed_arguments={arguments}"


def test_named_templates_are_chosen_by_tools_or_by_name(model_copy, tiny_frontend):
    folder = model_copy / "additional_chat_templates"
    folder.mkdir()
    (folder / "tool_use.jinja").write_text("{{ tools | length }} tool")
    (folder / "plain.jinja").write_text(PLAIN)
    frontend = frontend_of(model_copy)
    assert frontend.render_chat(HELLO) == tiny_frontend.render_chat(HELLO)
    assert frontend.render_chat(HELLO, tools=[TOOL]).text == "1 tool"
    assert frontend.render_chat(HELLO, chat_template="plain").text == "user: Hello;"


def test_a_model_without_a_template_says_so_until_it_is_given_one(model_copy):
    (model_copy / "chat_template.jinja").unlink()
    frontend = frontend_of(model_copy)
    assert not frontend.has_chat_template
    with pytest.raises(RequestError, match=r"no chat template.*--chat-template"):
        frontend.render_chat(HELLO)
    frontend.tokenizer.chat_template = PLAIN
    assert frontend.render_chat(HELLO).text == "user: Hello;"
    (model_copy / "chat_template.json").write_text(json.dumps({"chat_template": PLAIN}))
    assert frontend_of(model_copy).render_chat(HELLO).text == "user: Hello;"


@pytest.mark.parametrize("encoding", [None, "utf-8", "utf-8-sig", "utf-16"])
def test_the_chat_template_option_is_a_template_or_a_file(tiny, tmp_path, encoding):
    template = option = "{# " + "long " * 1000 + "#}\né\n" + PLAIN + "\n"
    if encoding:
        option = tmp_path / "template.jinja"
        option.write_text(template, encoding, newline="\r\n")
    frontend = frontend_of(tiny(), chat_template=option)
    assert frontend.render_chat(HELLO).text == "é\nuser: Hello;"


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("./missing.jinja", "neither a file nor a Jinja template"),
        (os.devnull, "holds no Jinja template"),
        ("fine\n{% for %}", "not valid Jinja, on line 2"),
    ],
)
def test_a_bad_option_is_refused_at_the_start(tiny, option, message):
    with pytest.raises(ConfigError, match=message):
        frontend_of(tiny(), chat_template=option)


def test_a_request_cannot_name_a_file_as_its_template(tiny_frontend, tmp_path):
    (tmp_path / "template.jinja").write_text(PLAIN)
    with pytest.raises(RequestError, match="text of a Jinja template"):
        tiny_frontend.render_chat(HELLO, chat_template=str(tmp_path / "template.jinja"))


@pytest.mark.parametrize(
    ("messages", "options", "message"),
    [
        ([], {}, "messages is empty"),
        ("Hello", {}, "messages must be a list"),
        (["Hello"], {}, r"messages\[0\] must be a dict"),
        (HELLO * (MAX_MESSAGES + 1), {}, f"at most {MAX_MESSAGES}"),
        ([{"content": "a"}], {}, r"messages\[0\].role"),
        ([{"role": "user", "text": "a"}], {}, r"messages\[0\] has no content"),
        (user(5), {}, r"messages\[0\].content must be a string or a list"),
        (user("\ud83e"), {}, r"messages\[0\].content.*lone surrogate"),
        (user([{"type": "text"}]), {}, r"content\[0\].text must be a string"),
        (user([{"type": "image_url", "image_url": {"url": "data:,"}}]), {}, "no vision tower"),
        (
            [{"role": "assistant", "tool_calls": [{"function": {"arguments": "{}"}}]}],
            {},
            "function.name",
        ),
        (HELLO, {"continue_final_message": True}, "add_generation_prompt=False"),
        (HELLO, {"chat_template_kwargs": {"tokenize": True}}, "may not set 'tokenize'"),
        (HELLO, {"chat_template_content_format": "parts"}, "auto, string or openai"),
        (HELLO, {"chat_template": "{{ raise_exception('Roles must alternate') }}"}, "alternate"),
        (HELLO, {"chat_template": "{{ messages.__class__.__name__ }}"}, "unsafe"),
        (HELLO, {"chat_template": "{{ messages.clear() }}"}, "unsafe"),
    ],
)
def test_a_bad_conversation_is_refused(tiny_frontend, messages, options, message):
    with pytest.raises(RequestError, match=message):
        tiny_frontend.render_chat(messages, **options)


DIALECT = """{{ bos_token }}{{ tools | tojson(indent=2) }}{{ documents }}{{ strftime_now('%%') }}
{% set ns = namespace(roles=[]) %}
{% macro show(key, value=(1, 2)) %}{{ key ~ '=%s' % (value,) }}{% endmacro %}
{% for m in messages if m.role != 'system' %}
    {% if loop.index > 2 %}{% break %}{% endif %}
    {% set ns.roles = ns.roles + [m.role] %}
    {% for key, value in {'<é>': 2 ** 3 * 2}.items() %}{{ show(key, value) }}{% endfor %}
    {{ ns.roles | map('upper') | join(', ') }} {{ '-'.join(ns.roles | reverse) }} {{ loop.last }}
    {% filter upper %}{{ '{:>6}'.format(m.role) }}{% endfilter %}
    {% generation %}{{ (m.content | trim) if trims else m.content }}{% endgeneration %};
{% endfor %}"""


def weather(city: str):
    """The weather now.

    Args:
        city: Where
    """


@pytest.mark.parametrize("trims", [False, True])
@pytest.mark.parametrize("continued", [False, True])
def test_the_dialect_is_that_of_transformers(tiny_frontend, trims, continued):
    messages = [*user("Hi"), {"role": "assistant", "content": "It is "}]
    options = {
        "chat_template": DIALECT,
        "tools": [TOOL, weather],
        "add_generation_prompt": False,
        "continue_final_message": continued,
    }
    expected = tiny_frontend.tokenizer.apply_chat_template(
        messages, tokenize=False, trims=trims, **options
    )
    prompt = tiny_frontend.render_chat(messages, chat_template_kwargs={"trims": trims}, **options)
    assert prompt.text == expected


def round_of_calls(*ids):
    calls = [{"id": each, "function": {"name": "f", "arguments": "null"}} for each in ids]
    parts = [{"type": "text", "text": "4"}, {"type": "text", "text": "2"}]
    return [
        {"role": "assistant", "content": None, "tool_calls": calls},
        *({"role": "tool", "tool_call_id": each, "content": parts} for each in ids),
    ]


def test_ids_follow_mistrals_rule_only_in_its_templates(tiny_frontend):
    given = ["a1B2c3D4e", "chatcmpl-tool-0123456789abcdef", "call_1", "call_2"]
    template = (
        "{{ messages[0].tool_calls | map(attribute='id') | join(' ') }};"
        "{{ messages[1:] | map(attribute='tool_call_id') | join(' ') }};"
    )

    def ids(template):
        text = tiny_frontend.render_chat(round_of_calls(*given), chat_template=template).text
        of_calls, of_results, _ = text.split(";")
        assert of_calls == of_results
        return of_calls.split()

    assert ids(template) == given
    fitted = ids(template + "[TOOL_CALLS]")
    assert fitted[:2] == ["a1B2c3D4e", "789abcdef"]
    assert len({each for each in fitted if len(each) == 9 and each.isalnum()}) == 4


def test_a_tools_result_is_text_and_null_arguments_are_none(tiny_frontend):
    prompt = tiny_frontend.render_chat(
        round_of_calls("1"),
        chat_template="{{ messages[0].tool_calls[0].function.arguments }}{{ messages[1].content }}",
        chat_template_content_format="openai",
    )
    assert prompt.text == "{}4\n2"


@pytest.mark.parametrize("key", ["reasoning", "reasoning_content"])
def test_reasoning_reaches_a_template_under_both_names(tiny_frontend, key):
    messages = [{"role": "assistant", key: "Hm."}]
    template = "{{ messages[0].reasoning }}{{ messages[0].reasoning_content }}"
    assert tiny_frontend.render_chat(messages, chat_template=template).text == "Hm.Hm."
