"""Mistral's rule for the id of a tool call: nine letters and digits."""

import hashlib
import secrets
import string

_LENGTH = 9


def new_mistral_id() -> str:
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(_LENGTH))


def as_mistral_id(call_id: str) -> str:
    """Return the id's last nine characters as vLLM does, or a hash if those are not valid."""
    end = call_id[-_LENGTH:]
    if len(end) == _LENGTH and end.isascii() and end.isalnum():
        return end
    return hashlib.sha256(call_id.encode()).hexdigest()[:_LENGTH]
