"""Harmony's special tokens, and the characters that stand for them in an answer's text.

The stand-ins are lone surrogates, which no token decodes to. So a model that spells out "<|end|>",
as when it quotes its user, does not end its message.
"""

START, END, MESSAGE, CHANNEL, CONSTRAIN, RETURN, CALL = map(chr, range(0xD800, 0xD807))

NAMES = {
    START: "<|start|>",
    END: "<|end|>",
    MESSAGE: "<|message|>",
    CHANNEL: "<|channel|>",
    CONSTRAIN: "<|constrain|>",
    RETURN: "<|return|>",
    CALL: "<|call|>",
}
CLOSERS = (END, RETURN, CALL)
END_OF_TEXT = "<|endoftext|>"  # not of the format, but gpt-oss stops at it too

FUNCTIONS = "functions."  # starts the name of a request's tool in a header
