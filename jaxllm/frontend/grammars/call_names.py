"""Builds a Lark grammar that constrains only the names in a model's tool calls."""

from collections.abc import Callable

from jaxllm.frontend.grammars import gbnf
from jaxllm.types.structured import CallNamesParams

_TERMINALS = r"""TEXT: /(?s).+/
SPACE: /[ \t\r\n]*/
LIST: SPACE "["? SPACE
KEY: "{" SPACE "\"name\"" SPACE ":" SPACE "\""
PAST_NAME: /["(\[{<> \n]|:[0-9]/"""


def grammar_of(params: CallNamesParams, special_id: Callable[[str], int | None]) -> str:
    """Return the grammar. A marker may come as text, or as a special token if there is one.

    A lazy rule ends the free text where it first matches. Saying the same with `~` would exhaust
    llguidance's fuel on a hundred names.
    """
    ids = {marker: special_id(marker) for marker in params.markers}
    tokens = {marker: f"<[{each}]>" for marker, each in ids.items() if each is not None}
    others = [token for marker, token in tokens.items() if marker not in params.openers]
    written = f"TEXT? ({' | '.join(map(gbnf.literal, params.openers))})"
    names = f"({' | '.join(map(gbnf.literal, params.names))})"
    key = f"SPACE {gbnf.literal(params.before_name)}" if params.before_name else "LIST KEY"
    if params.has_bare_names:
        after_opener, names = "name", f"LIST KEY? {names}"
    else:  # only the key shows that it is a call: reasoning often mentions an opener
        after_opener, written = "(key name)?", f"{written} {key}"
    opened = [f"{tokens[each]} {after_opener}" for each in params.openers if each in tokens]
    return f"""start: ({" | ".join(["TEXT", "written name", *opened, *others])})*
written[lazy]: {written}
key[lazy]: {key}
name: NAME ({" | ".join(["PAST_NAME", *others])})
NAME: {names}
{_TERMINALS}"""
