"""Token ids to text, one token at a time and in constant time for each.

A token adds the same bytes wherever it stands, except at the very start of a text. So each token
is decoded once, and only a character that is split over tokens needs any state.
"""

import codecs
import re
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

_LONG = 256  # ids, from which on a text is decoded by the call that releases the GIL
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")

# Byte-level vocabularies write a printable byte as itself, and the others from U+0100 upward.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_UNPRINTABLE = sorted(set(range(256)).difference(_PRINTABLE))
_BYTE_OF_LETTER = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + offset): byte for offset, byte in enumerate(_UNPRINTABLE)
}


class Pieces(dict[int, str | bytes]):
    """Maps a token id to its text, or to bytes if it holds part of a character. Lazily filled."""

    def __init__(self, backend: Any) -> None:
        self._backend = backend
        added = backend.get_added_tokens_decoder()
        self.special_ids = frozenset(token_id for token_id in added if added[token_id].special)
        self._special_ids_without: dict[tuple[str, ...], frozenset[int]] = {}
        # A byte-level decoder would take the letters of an added "Größe" for bytes.
        self._verbatim = {
            token_id: token.content
            for token_id, token in added.items()
            if type(backend.decoder).__name__ == "ByteLevel"
            and not token.content.isascii()
            and not token.content.startswith("Ġ")  # a space, so it is written in bytes
            and backend.model.token_to_id(token.content) is None
        }

    def special_ids_without(self, markers: tuple[str, ...]) -> frozenset[int]:
        if markers not in self._special_ids_without:
            marker_ids = map(self._backend.token_to_id, markers)
            self._special_ids_without[markers] = self.special_ids.difference(marker_ids)
        return self._special_ids_without[markers]

    def __missing__(self, token_id: int) -> str | bytes:
        alone = self.at_start(token_id)
        piece = self._raw_bytes(token_id) if "\ufffd" in alone else None
        # The second of two keeps the space that SentencePiece strips from a text's first word.
        self[token_id] = piece or self.decode([token_id, token_id])[len(alone) :]
        return self[token_id]

    def at_start(self, token_id: int) -> str:
        return self.decode([token_id])

    def text(self, token_id: int) -> str:
        piece = self[token_id]
        return piece if isinstance(piece, str) else piece.decode(errors="replace")

    def decode(self, token_ids: Sequence[int]) -> str:
        if self._verbatim.keys().isdisjoint(token_ids):
            if len(token_ids) < _LONG:
                return self._backend.decode(token_ids, skip_special_tokens=False)
            return self._backend.decode_batch([list(token_ids)], skip_special_tokens=False)[0]
        return "".join(
            "".join(self._verbatim[each] for each in run) if is_verbatim else self.decode(list(run))
            for is_verbatim, run in groupby(token_ids, self._verbatim.__contains__)
        )

    def _raw_bytes(self, token_id: int) -> bytes | None:
        token = self._backend.id_to_token(token_id)
        if match := _BYTE_TOKEN.fullmatch(token):
            return bytes.fromhex(match[1])
        if all(letter in _BYTE_OF_LETTER for letter in token):
            return bytes(_BYTE_OF_LETTER[letter] for letter in token)
        return None  # the token really is U+FFFD


class Detokenizer:
    """Decodes one sequence incrementally."""

    __slots__ = ("_at_start", "_incomplete", "_pieces", "_skipped", "_stand_ins")

    def __init__(
        self,
        pieces: Pieces,
        prompt_token_ids: Sequence[int],
        *,
        skip_special_tokens: bool,
        markers: tuple[str, ...] = (),
        stand_ins: Mapping[int, str] | None = None,
    ) -> None:
        """`markers` are never skipped. `stand_ins` has text to write for some token ids."""
        self._pieces = pieces
        self._skipped = pieces.special_ids_without(markers) if skip_special_tokens else frozenset()
        self._at_start = self._skipped.issuperset(prompt_token_ids)
        self._incomplete = b""
        self._stand_ins = stand_ins or {}

    def add(self, token_id: int) -> str:
        """Return the characters that this token completes."""
        if token_id in self._stand_ins:
            broken, self._incomplete = self.finish(), b""
            return broken + self._stand_ins[token_id]
        if token_id in self._skipped:
            return ""
        piece = self._pieces[token_id]
        if self._at_start and piece:
            self._at_start = False
            if isinstance(piece, str):
                return self._pieces.at_start(token_id)
        if isinstance(piece, str):
            if not self._incomplete:
                return piece
            piece = piece.encode()
        data = self._incomplete + piece
        text, used = codecs.utf_8_decode(data, "replace", False)
        self._incomplete = data[used:]
        return text

    def finish(self) -> str:
        """Return U+FFFD if the sequence ended inside a character, and otherwise nothing."""
        return self._incomplete.decode(errors="replace")
