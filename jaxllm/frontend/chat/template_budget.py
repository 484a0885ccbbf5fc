"""Bounds the time and memory of a chat template, whose loops run over whatever a client sends."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import wraps
from typing import Any

from jinja2 import TemplateRuntimeError, nodes, pass_context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

MAX_TEMPLATE_STEPS = 2**22  # turns of loops, calls, filters and operators
MAX_TEMPLATE_CHARACTERS = 2**26  # of the prompt, and of any value on the way to it
_CHARACTERS_PER_STEP = 1024
_ITEMS_PER_STEP = 64
_MAX_INTEGER_BITS = 2**12

_COUNTED = "counted value"  # a filter that no template can name
_PADDERS = {"batch", "center", "expandtabs", "ljust", "rjust", "slice", "tojson", "zfill"}
_WIDE_FIELD = re.compile(r"(%|\{[^{}]*:)\D{0,4}\d{8}")


class OverBudget(TemplateRuntimeError):
    """A template has passed one of the limits."""


@dataclass(slots=True)
class _Budget:
    left: int


_budget: ContextVar[_Budget] = ContextVar("template_budget")


@contextmanager
def budget() -> Iterator[None]:
    """Start a new budget, for one compilation or rendering in a `BudgetedSandbox`."""
    token = _budget.set(_Budget(MAX_TEMPLATE_STEPS))
    try:
        yield
    finally:
        _budget.reset(token)


class BudgetedSandbox(ImmutableSandboxedEnvironment):
    """Jinja's sandbox, with added limits on a template's steps and the size of its values."""

    intercepted_binops = frozenset(("+", "*", "**", "%"))

    def __init__(self, filters: dict[str, Callable[..., Any]], **options: Any) -> None:
        super().__init__(**options)
        given = self.filters | filters
        self.filters = {name: _counted_filter(name, each) for name, each in given.items()}
        self.filters[_COUNTED] = _counted_whole

    def counted_tree(self, source: str) -> nodes.Template:
        return _Counting().visit(self.parse(source)).set_environment(self)

    def call(self, context: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        method = getattr(function, "__wrapped__", function)  # the sandbox wraps `format`
        if isinstance(text := getattr(method, "__self__", None), str):
            if method.__name__ == "join" and args:
                args = (list(args[0]), *args[1:])
                _check_ahead("join", args[0], [text])
            else:
                _check_ahead(method.__name__, text, [*args, *kwargs.values()])
        return _counted(super().call(context, function, *args, **kwargs))

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        if isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length()
            bits = bits * right if operator == "**" else bits + right.bit_length()
            if bits > _MAX_INTEGER_BITS:
                raise OverBudget(f"it makes a number of over {_MAX_INTEGER_BITS} bits")
        elif operator == "*" and (isinstance(left, int) or isinstance(right, int)):
            count, repeated = (left, right) if isinstance(left, int) else (right, left)
            _check_size(count * _whole_size(repeated))
        elif operator == "%":
            _check_ahead("format", left, [])
        return _counted(super().call_binop(context, operator, left, right))

    def concat(self, parts: Iterable[str]) -> str:  # type: ignore[override]
        """Joins what a template, a macro or a block writes."""
        kept, size = [], 0
        for part in parts:
            size += len(part)
            _check_size(size)
            kept.append(part)
        return _counted("".join(kept))


class _Counting(NodeTransformer):
    """Counts what the sandbox has no hook for: loops, `~`, and literals that hold other values."""

    def visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> Any:
        node = self.generic_visit(node)
        if isinstance(node, nodes.For):
            if node.test is None:
                node.body.insert(0, nodes.ExprStmt(_through_filter(nodes.Const(None))))
            else:
                node.test = _through_filter(node.test)
        is_literal = isinstance(node, nodes.List | nodes.Dict | nodes.Tuple)
        if isinstance(node, nodes.Concat) or (is_literal and getattr(node, "ctx", "") != "store"):
            return _through_filter(node)
        return node


def _through_filter(node: nodes.Node) -> nodes.Filter:
    return nodes.Filter(node, _COUNTED, [], [], None, None, lineno=node.lineno or 1)


def _counted_filter(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    first = 1 if hasattr(function, "jinja_pass_arg") else 0  # after Jinja's own context

    @wraps(function)
    def counted(*args: Any, **kwargs: Any) -> Any:
        value = list(args[first]) if name == "join" else args[first]
        _check_ahead(name, value, [*args[first + 1 :], *kwargs.values()])
        return _counted(function(*args[:first], value, *args[first + 1 :], **kwargs))

    return counted


def _check_ahead(name: str, value: Any, arguments: list[Any]) -> None:
    """Refuses a filter or string method that would make a huge value out of small ones."""
    if name in _PADDERS:
        _check_size(max((each for each in arguments if isinstance(each, int)), default=0))
    elif name == "format" and isinstance(value, str) and _WIDE_FIELD.search(value):
        _check_size(MAX_TEMPLATE_CHARACTERS + 1)
    elif name == "join":
        _check_size(_whole_size(value) + len(value) * sum(map(_whole_size, arguments[:1])))
    elif name == "indent" and isinstance(value, str) and arguments:
        width = arguments[0] if isinstance(arguments[0], int) else _whole_size(arguments[0])
        _check_size((value.count("\n") + 1) * width)
    elif name == "replace" and isinstance(value, str) and len(arguments) > 1:
        _check_size(value.count(str(arguments[0])) * _whole_size(arguments[1]))


def _counted[T](value: T) -> T:
    steps = 1
    if isinstance(value, str | list | tuple):
        _check_size(len(value))
        steps += len(value) // (_CHARACTERS_PER_STEP if isinstance(value, str) else _ITEMS_PER_STEP)
    _spend(steps)
    return value


@pass_context  # or Jinja would run it on a constant just once, while compiling
def _counted_whole[T](_: Any, value: T) -> T:
    """Count a value with all that it nests, as a list that holds another twice doubles in size."""
    if isinstance(value, list | tuple | dict):
        _whole_size(value)
    return _counted(value)


def _whole_size(value: Any) -> int:
    size, pending = 0, [value]
    while pending:
        each = pending.pop()
        size += len(each) if isinstance(each, str) else 1
        _check_size(size)
        if isinstance(each, list | tuple | dict):
            _spend(len(each))
            pending += each.values() if isinstance(each, dict) else each
    return size


def _spend(steps: int) -> None:
    remaining = _budget.get()
    remaining.left -= steps
    if remaining.left < 0:
        raise OverBudget(f"it takes over {MAX_TEMPLATE_STEPS} steps. Send fewer messages or tools")


def _check_size(size: int) -> None:
    if size > MAX_TEMPLATE_CHARACTERS:
        raise OverBudget(f"it makes a value of over {MAX_TEMPLATE_CHARACTERS} characters")
