"""A Lark grammar that holds the names in a model's tool calls, and leaves all else free."""

from collections.abc import Callable

from jaxllm.frontend.grammars import gbnf
from jaxllm.types.structured import CallNamesParams

_TERMINALS = r"""TEXT: /(?s).+/
SPACE: /[ \t\r\n]*/
LIST: SPACE "["? SPACE
KEY: "{" SPACE "\"name\"" SPACE ":" SPACE "\""
PAST_NAME: /["(\[{ ]/"""


def grammar_of(params: CallNamesParams, special_id: Callable[[str], int | None]) -> str:
    """A marker may come as text, and as a special token if the tokenizer has it.

    A lazy rule ends the free text where it first matches. Saying the same with `~` would exhaust
    llguidance's fuel on a hundred names.
    """
    ids = {marker: special_id(marker) for marker in params.markers}
    tokens = {marker: f"<[{each}]>" for marker, each in ids.items() if each is not None}
    others = [token for marker, token in tokens.items() if marker not in params.openers]
    spelled = f"TEXT? ({' | '.join(map(gbnf.literal, params.openers))})"
    names = f"({' | '.join(map(gbnf.literal, params.names))})"
    if params.has_bare_names:
        after_opener, names = "name", f"LIST KEY? {names}"
    else:  # only the key shows that it is a call: reasoning often mentions an opener
        after_opener, spelled = "(key name)?", f"{spelled} LIST KEY"
    opened = [f"{tokens[each]} {after_opener}" for each in params.openers if each in tokens]
    return f"""start: ({" | ".join(["TEXT", "spelled name", *opened, *others])})*
spelled[lazy]: {spelled}
key[lazy]: LIST KEY
name: NAME ({" | ".join(["PAST_NAME", *others])})
NAME: {names}
{_TERMINALS}"""
