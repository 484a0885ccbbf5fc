"""The histories that agents send, in templates that read them as real models' do."""

import copy

import pytest

from jaxllm import RequestError


def each_message(body):
    return "{% for m in messages %}" + body + "{% endfor %}"


def refusing(condition):
    return "{% if " + condition + " %}{{ raise_exception('Not so') }}{% endif %}"


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


def call(key, **function):
    return {"id": key, "function": {"name": "f", "arguments": f'{{"a": "{key}"}}'} | function}


def calling(*keys, content=None):
    return said("assistant", content, tool_calls=list(map(call, keys)))


def result(key):
    return said("tool", key.upper(), tool_call_id=key)


CALLS = "{% for c in m.tool_calls %}({{ c.function.arguments.a }}){% endfor %}"
TURN = "{{ m.role }}:{{ m.content }}" + CALLS + ";"
ASKED = said("user", "Q")


@pytest.fixture
def rendered(tiny_frontend):
    def rendered(template, *messages, **options):
        before = copy.deepcopy(messages)
        text = tiny_frontend.render_chat(messages, chat_template=template, **options).text
        assert messages == before
        return text

    return rendered


@pytest.mark.parametrize(
    "template",
    [
        each_message(
            "{% set content = m.content %}[{% for p in content %}{{ p.text }}{% endfor %}]"
        ),
        "{% macro show(given) %}[{% for p in given %}{{ p.text }}{% endfor %}]{% endmacro %}"
        + each_message("{{ show(m['content']) }}"),
        each_message(
            "[{% for p in m.get('content') if p.type == 'text' %}{{ p.text }}{% endfor %}]"
        ),
        each_message("[{{ m.content | map(attribute='text') | join }}]"),
        each_message("[{{ m.content[0].text }}]"),
        each_message("{% if 0 %}{% for p in m.content %}{% endfor %}{% endif %}[{{ m.content }}]"),
        each_message(
            "{% set c = m.content %}{{ open + '' }}{% for p in c %}{{ p.text }}{% endfor %}]"
        ),
    ],
    ids=["variable", "macro", "condition", "filter", "index", "unused loop", "needs a variable"],
)
def test_content_arrives_by_whatever_way_the_template_reads_it(rendered, template):
    options = {"chat_template_kwargs": {"open": "["}}
    assert rendered(template, said("user", "Name a fish."), **options) == "[Name a fish.]"
    history = [said("system", "S"), ASKED, said("assistant", "A"), result("x")]
    assert rendered(template, *history, **options) == "[S][Q][A][X]"


@pytest.mark.parametrize("system", ["m.content", "m.content[0].text"])
def test_each_role_gets_the_form_that_the_template_reads_for_it(rendered, system):
    template = each_message(
        "{% if m.role == 'system' %}{{ " + system + " }}"
        "{% else %}{% for p in m.content %}[{{ p.text }}]{% endfor %}{% endif %}"
    )
    messages = [said("system", parts("a", "b")), said("user", parts("c", "d"))]
    assert rendered(template, *messages) == "a\nb[c][d]"


@pytest.mark.parametrize(
    "body",
    [
        refusing("m.role == 'system' and not loop.first") + TURN,
        "{% if m.role != 'system' or loop.first %}" + TURN + "{% endif %}",
    ],
    ids=["refuses", "passes over"],
)
def test_a_template_for_one_system_message_gets_them_all_in_it(rendered, body):
    messages = [said("system", "a"), said("developer", "b"), ASKED, said("system", "c"), ASKED]
    assert rendered(each_message(body), *messages) == "system:a\n\nb\n\nc;user:Q;user:Q;"
    assert rendered(each_message(TURN), *messages) == "system:a;system:b;user:Q;system:c;user:Q;"


def test_a_system_message_that_would_be_lost_opens_the_first_users(rendered):
    template = each_message("{% if m.role != 'system' %}" + TURN + "{% endif %}")
    assert rendered(template, said("system", "S"), ASKED) == "user:S\n\nQ;"


def test_turns_of_one_role_are_joined_where_roles_must_alternate(rendered):
    template = each_message(refusing("(m.role == 'user') != loop.index is odd") + TURN)
    messages = [ASKED, said("user", parts("R")), said("assistant", "A"), calling("x")]
    assert rendered(template, *messages) == "user:Q\n\nR;assistant:A(x);"
    with pytest.raises(RequestError, match="Not so"):
        rendered(template, said("assistant", "A"))


def test_parallel_calls_take_turns_where_a_turn_holds_one(rendered):
    template = each_message(refusing("m.tool_calls | length > 1") + TURN)
    messages = [ASKED, calling("x", "y", content="A"), result("y"), result("x")]
    assert rendered(template, *messages) == "user:Q;assistant:A(y);tool:Y;assistant:(x);tool:X;"


@pytest.mark.parametrize("role", ["human", "User", "tool"])
def test_a_message_that_the_template_would_leave_out_is_refused(rendered, role):
    template = each_message("{% if m.role in ['user', 'assistant'] %}" + TURN + "{% endif %}")
    with pytest.raises(RequestError, match=f"leave out a message with the role '{role}'"):
        rendered(template, ASKED, said(role, "a"))


def test_a_user_under_another_name_is_not_left_out(rendered):
    template = each_message("{% if m.role in ['system', 'user'] %}" + TURN + "{% endif %}")
    with pytest.raises(RequestError, match="leave out a message with the role 'human'"):
        rendered(template, said("system", "S"), said("human", "a"))
    assert rendered(each_message(TURN), said("human", "a")) == "human:a;"


def test_calls_reach_a_template_that_has_no_place_for_them_as_text(rendered):
    history = [ASKED, calling("x", content="A"), result("x"), calling("é"), result("é")]
    shown = '{"name": "f", "arguments": {"a": "%s"}}'
    assert rendered(each_message("{{ m.content }};"), *history) == (
        f"Q;A\n\n{shown % 'x'};X;{shown % 'é'};É;"
    )


def test_documents_that_the_template_would_leave_out_are_refused(rendered):
    with pytest.raises(RequestError, match="no place for documents"):
        rendered(each_message(TURN), ASKED, chat_template_kwargs={"documents": [{"text": "a"}]})


def test_calls_reach_a_template_that_wants_null_content_and_arguments_as_text(rendered):
    template = each_message(
        "{% if m.content is none %}{{ ':' + m.tool_calls[0].function.arguments }}"
        "{% else %}{{ m.content }}{% endif %}"
    )
    assert rendered(template, ASKED, calling("é"), result("é")) == 'Q:{"a": "é"}É'


def test_a_tool_with_only_a_name_reaches_a_template_that_reads_more(rendered):
    template = (
        "{% for t in tools %}{{ t.function.name + t.function.description }}"
        "{{ t.function.parameters.properties | tojson }}{% endfor %}" + each_message(TURN)
    )
    tools = [{"type": "function", "function": {"name": "f"}}]
    assert rendered(template, ASKED, tools=tools) == "f{}user:Q;"
    plain = "{{ tools[0].function | tojson }}" + each_message(TURN)
    assert rendered(plain, ASKED, tools=tools) == '{"name": "f"}user:Q;'


@pytest.mark.parametrize(
    ("arguments", "shown"), [(" ", "{}"), ('{"a": "b\nc"}', '{"a": "b\\nc"}'), ("{}", "{}")]
)
def test_a_call_is_shown_as_a_model_writes_it(rendered, arguments, shown):
    echoed = {"function": {"arguments": arguments, "name": "f", "parsed_arguments": None}}
    template = "{% set c = messages[0].tool_calls[0] %}{{ c.type }}{{ c.function | tojson }}"
    text = rendered(template, said("assistant", None, tool_calls=[echoed]))
    assert text == f'function{{"name": "f", "arguments": {shown}}}'


@pytest.mark.parametrize(
    ("message", "shown"),
    [
        ({"role": "assistant"}, "assistant:;"),
        ({"role": "assistant", "tool_calls": [], "annotations": []}, "assistant:;"),
        (said("assistant", None, refusal="No."), "assistant:No.;"),
        (said("assistant", None, function_call=call("x")["function"]), "assistant:(x);"),
        (said("function", "X", name="f"), "tool:X;"),
        (said("assistant", "A", reasoning="", reasoning_content="Hm"), "Hm assistant:A;"),
        (said("assistant", [{"type": "thinking", "thinking": "Hm"}, "A"]), "Hm assistant:A;"),
        (said("assistant", [{"type": "thinking", "thinking": parts("H", "m")}]), "Hm assistant:;"),
        (said("assistant", [{"type": "reasoning", "reasoning": "Hm"}, "A"]), "Hm assistant:A;"),
        (said("assistant", [{"type": "reasoning", "text": "Hm"}, "A"]), "Hm assistant:A;"),
    ],
)
def test_all_that_a_message_says_reaches_the_template(rendered, message, shown):
    thought = "{% if m.reasoning_content %}{{ m.reasoning_content }} {% endif %}"
    assert rendered(each_message(thought + TURN), message) == shown


@pytest.mark.parametrize(
    ("message", "named"),
    [
        (said("assistant", None, audio={"id": "a"}), "audio is not supported"),
        (said("user", [{"type": "thinking", "thinking": "a"}]), "only an assistant's"),
        ({"role": "assistant", "text": "a"}, "has no content"),
    ],
)
def test_what_cannot_reach_the_template_is_refused(rendered, message, named):
    with pytest.raises(RequestError, match=named):
        rendered(each_message(TURN), message)
