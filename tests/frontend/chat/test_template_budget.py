import pytest

from jaxllm import RequestError
from jaxllm.frontend.chat import template_budget

MESSAGES = [{"role": "user", "content": "Hi"}] * 100


@pytest.mark.parametrize(
    "template",
    [
        "{% for a in messages %}{% for b in messages %}{{ b.content }}{% endfor %}{% endfor %}",
        "{% for a in messages %}{% for b in messages %}{{ b['role'] }}{% endfor %}{% endfor %}",
        "{% for a in messages %}{% for b in range(100) %}.{% endfor %}{% endfor %}",
        "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}"
        "{{ f([messages | length, 14] | min) }}.",
    ],
)
def test_a_template_that_runs_too_long_fails_that_request_only(
    tiny_frontend, monkeypatch, template
):
    monkeypatch.setattr(template_budget, "MAX_TEMPLATE_STEPS", 1000)
    with pytest.raises(RequestError, match="over 1000 steps"):
        tiny_frontend.render_chat(MESSAGES, chat_template=template)
    for _ in range(5):
        assert tiny_frontend.render_chat(MESSAGES[:3], chat_template=template).text


@pytest.mark.parametrize(
    "template",
    [
        "{{ raise_exception.__globals__.keys() }}",
        "{{ messages.pop() }}",
        "{% include 'config.json' %}",
        "{{ range(10**9) | list }}",
    ],
)
def test_a_template_stays_in_its_sandbox(tiny_frontend, template):
    with pytest.raises(RequestError, match=r"unsafe|no loader|too big"):
        tiny_frontend.render_chat(MESSAGES, chat_template=template)


def repeating(statement, start):
    return (
        f"{{% set ns = namespace(x={start}) %}}{{% for _ in range(99) %}}"
        f"{{% set ns.x = {statement} %}}{{% endfor %}}{{{{ ns.x }}}}"
    )


@pytest.mark.parametrize(
    "template",
    [
        "{% for a in messages %}{% for b in messages %}{% endfor %}{% endfor %}",
        "{% for a in messages %}{% for b in messages if false %}{% endfor %}{% endfor %}",
        "{% for a in messages recursive %}{{ loop(messages) }}{% endfor %}",
        "{% for a in messages %}" + "text " * 50 + "{% endfor %}",
        "{% set unused %}{% for a in messages %}" + "text " * 50 + "{% endfor %}{% endset %}",
        "{{ 'a' * 10**12 }}",
        "{{ 10**12 * [1] }}",
        "{{ 10**(10**10) }}",
        "{{ 'a' | center(10**12) }}",
        "{{ 'a'.ljust(10**12) }}",
        "{{ 'a\nb' | indent(10**12) }}",
        "{{ [1] | tojson(indent=10**12) }}",
        "{{ '%999999999999s' % 'a' }}",
        "{{ '{:>999999999999}'.format('a') }}",
        "{{ ('a' * 9000).replace('a', 'a' * 9000) }}",
        "{{ ('a' * 9000).join(['a'] * 100) }}",
        "{{ range(100) | join('a' * 9000) }}",
        repeating("ns.x ~ ns.x", "'a'"),
        repeating("ns.x + ns.x", "[1]"),
        repeating("ns.x * ns.x", "2"),
        repeating("[ns.x, ns.x]", "1"),
        repeating("{'a': ns.x, 'b': ns.x}", "1"),
    ],
    ids=lambda template: template[:90],
)
def test_an_endless_or_huge_template_is_refused(tiny_frontend, monkeypatch, template):
    monkeypatch.setattr(template_budget, "MAX_TEMPLATE_STEPS", 1000)
    monkeypatch.setattr(template_budget, "MAX_TEMPLATE_CHARACTERS", 10_000)
    with pytest.raises(
        RequestError, match=r"over (1000 steps|10000 characters|4096 bits)|recursion"
    ):
        tiny_frontend.render_chat(MESSAGES, chat_template=template)


def test_a_huge_source_is_not_compiled(tiny_frontend):
    with pytest.raises(RequestError, match="at most 262144"):
        tiny_frontend.render_chat(MESSAGES, chat_template="{{ 1 }}" * 40_000)
