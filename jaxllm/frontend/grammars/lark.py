"""Converts each kind of constraint to a Lark grammar."""

import json
import re
from collections.abc import Callable

import msgspec
from llguidance import StructTag, regex_to_lark

from jaxllm.frontend.grammars import gbnf, json_schema
from jaxllm.types.errors import RequestError
from jaxllm.types.structured import FramedParams, StructuredOutputsParams, json_document

_PIECE = re.compile(
    r"""(?P<comment>(?://|\#).*)
    |"(?:[^"\\\n]|\\.)*+"? | /(?:[^/\\]|\\.)*+/? | (?P<special><[^<>\s]++>)
    |'(?P<quoted>(?:[^'\\\n]|\\.)*+)'?
    |(?P<json>%json\s*+)
    |^[ \t]*+[?!]?(?P<rule>[a-z_][\w-]*+)(?=[ \t]*+[:\[.{])""",
    re.VERBOSE | re.MULTILINE,
)


class _Structure(msgspec.Struct):
    begin: str
    schema: dict
    end: str


class _StructuralTag(msgspec.Struct):
    structures: list[_Structure]
    triggers: list[str]


def grammar_of(params: StructuredOutputsParams, is_special: Callable[[str], bool]) -> str:
    if isinstance(params, FramedParams):
        rules = (
            f"\n{name}: %lark {{\n{grammar_of(part, is_special)}\n}}"
            for name, part in params.parts.items()
        )
        return params.frame + "".join(rules)
    if params.regex is not None:
        return f"start: /{regex_to_lark(params.regex or '()', 'dw')}/"  # \d and \w are ASCII
    if params.choice is not None:
        return f"start: CHOICE\nCHOICE: {' | '.join(map(gbnf.literal, params.choice))}"
    if params.structural_tag is not None:
        return _adapted(_tagged(params, is_special), params)
    if params.grammar is not None:
        text = params.grammar.removeprefix("\ufeff")
        return gbnf.to_lark(text) if gbnf.is_gbnf(text) else _adapted(text, params)
    given = {"type": "object"} if params.json_object else params.json
    document = given if isinstance(given, dict) else json_document("json", given)
    return f"start: {json_schema.expression(document, params)}"


def without_special_tokens(grammar: str) -> str:
    """Replace special tokens by id 0, so that the grammar compiles with any tokenizer."""
    return _PIECE.sub(lambda found: "<[0]>" if found["special"] else found[0], grammar)


def _adapted(text: str, params: StructuredOutputsParams) -> str:
    """Accept vLLM's Lark: single quotes, and the first rule as the start if there is no `start`.

    Schemas within it get the limits and the white space of any other.
    """
    pieces, rules, at = [], [], 0
    while found := _PIECE.search(text, at):
        pieces.append(text[at : found.start()])
        piece, at = found[0], found.end()
        match found.lastgroup:
            case "rule":
                rules.append(found["rule"])
            case "quoted":
                piece = '"' + re.sub(r"\\.|\"", _requoted, found["quoted"]) + '"'
            case "json":
                try:
                    document, at = json.JSONDecoder().raw_decode(text, at)
                except (ValueError, RecursionError) as error:
                    raise RequestError(f"A %json in the grammar is not JSON: {error}.") from None
                piece = json_schema.expression(json_document("grammar", document), params)
        pieces.append(piece)
    if not rules or text.lstrip().startswith("{"):
        raise RequestError(
            'The grammar must be GBNF, such as root ::= "a"+, or Lark, such as start: "a"+.'
        )
    return "".join([*pieces, text[at:], "" if "start" in rules else f"\nstart: {rules[0]}"])


def _requoted(found: re.Match[str]) -> str:
    return {'"': '\\"', "\\'": "'"}.get(found[0], found[0])


def _tagged(params: StructuredOutputsParams, is_special: Callable[[str], bool]) -> str:
    """Return the grammar of a structural tag: free text in which triggers open structures."""
    try:
        tag = msgspec.convert(
            json_document("structural_tag", params.structural_tag), _StructuralTag
        )
    except msgspec.ValidationError as error:
        raise RequestError(
            'structural_tag must be {"structures": [{"begin", "schema", "end"}], "triggers": '
            f"[...]}}: {error}."
        ) from None
    tags = [
        StructTag(trigger=trigger, begin=each.begin, grammar=each.schema, end=each.end)
        for each in tag.structures
        if (trigger := next((t for t in tag.triggers if t and each.begin.startswith(t)), None))
    ]
    if not tags or len(tags) < len(tag.structures):
        raise RequestError("structural_tag needs structures that each begin with a trigger.")
    return StructTag.to_grammar(tags, assume_special=any(map(is_special, tag.triggers)))
