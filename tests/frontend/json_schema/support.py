"""Follows a constraint's grammar byte by byte, with no model."""

import json

from jaxllm import RequestError
from jaxllm.frontend.grammars.lark import grammar_of
from jaxllm.sampling_params import StructuredOutputsParams
from jaxllm.types.vocabulary import Vocabulary, complaint

BYTES = Vocabulary(definition="byte", size=257, eos_token_ids=[256])


def compiled(params):
    matcher = BYTES.matcher(grammar_of(params, lambda _: False))
    if matcher.is_error():
        raise RequestError(complaint(matcher))
    return matcher


def matcher_of(schema, **options):
    return compiled(StructuredOutputsParams(json=schema, **options))


def allows_text(matcher, text):
    matcher, tokens = matcher.deep_copy(), list(text.encode())
    return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()


def allows(matcher, value):
    return allows_text(matcher, json.dumps(value, ensure_ascii=False))


def random_text(matcher, rng):
    """The answer of a model that draws any ASCII byte allowed, and likes to close things."""
    matcher, text = matcher.deep_copy(), bytearray()
    while True:
        bias = matcher.compute_logit_bias()
        allowed = [byte for byte in range(128) if bias[byte]]
        if matcher.is_accepting() and (not allowed or rng.random() < 0.3):
            return text.decode()
        closers = [byte for byte in b'"]},' if bias[byte]]
        text.append(rng.choice(closers if closers and rng.random() < 0.4 else allowed))
        assert matcher.consume_token(text[-1])


def forget_warnings():
    """Clear the caches that would keep a warning from being logged again."""
    from jaxllm.frontend.grammars import json_schema
    from jaxllm.frontend.tools import schemas

    for remembering in (
        json_schema.normalize._warn_of,
        json_schema._expression,
        schemas._normalized,
    ):
        remembering.cache_clear()
