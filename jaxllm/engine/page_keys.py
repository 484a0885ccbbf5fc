"""The prefix cache's keys for full pages: hashes of everything that decides their contents."""

from collections.abc import Callable
from functools import cached_property, lru_cache
from hashlib import sha256
from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

from jaxllm.types.requests import EngineRequest, Tile
from jaxllm.types.token_ids import ID_BYTES, TokenIds

if TYPE_CHECKING:
    from _hashlib import HASH

_TILE_MARK = b"\xff" * ID_BYTES  # is no token, so no tokens can pass for a tile
# Each turn of a conversation repeats the last. So the keys of recent prompts are kept, by blocks.
BLOCK_PAGES, REMEMBERED_BLOCKS = 64, 1024


class PageKeys:
    """The keys of consecutive pages. Each is the digest of one running hash at its page's end."""

    def __init__(self, running_hash: "HASH", page_size: int) -> None:
        self.keys: list[bytes] = []
        self.page_size = page_size
        self._hash = running_hash

    def add(self, token_ids: TokenIds, tiles: list[Tile], position: int) -> None:
        """Append the keys of the full pages of these tokens, which start at `position`."""
        data, step = token_ids.data, self.page_size * ID_BYTES
        marks: dict[int, bytes] = {}  # by the offset in `data` of the page where the tiles start
        for tile in tiles:
            offset = (tile.start - position) // self.page_size * step
            marks[offset] = marks.get(offset, b"") + _TILE_MARK + tile.identity
        update, digest, append = self._hash.update, self._hash.digest, self.keys.append
        for offset in range(0, len(data) - step + 1, step):
            if offset in marks:
                update(marks[offset])
            update(data[offset : offset + step])
            append(digest())

    def continued(self) -> "PageKeys":
        """Return an empty `PageKeys` for the pages that follow these in one sequence."""
        return PageKeys(self._hash.copy(), self.page_size)


class PromptKeys:
    """Hashes a prompt when its pages are first looked up."""

    def __init__(self, request: EngineRequest, hash_: Callable[[EngineRequest], PageKeys]) -> None:
        self._request, self._hash = request, hash_

    @cached_property
    def full_pages(self) -> PageKeys:
        return self._hash(self._request)


class OpenPrompts:
    """Gives all open requests with one prompt, such as its `n` samples, the same keys.

    Unless it `shares`, only the samples that another engine has prefilled together get the same.
    """

    def __init__(self, page_size: int, *, shares: bool = True) -> None:
        self._page_size, self._shares = page_size, shares
        self._keys: WeakValueDictionary[object, PromptKeys] = WeakValueDictionary()
        self._start = lru_cache(REMEMBERED_BLOCKS)(_start)
        self._block_after = lru_cache(REMEMBERED_BLOCKS)(_block_after)

    def keys_of(self, request: EngineRequest) -> PromptKeys:
        keys, owner = PromptKeys(request, self._hash), self._owner(request)
        if owner == (request.id,):
            return keys
        return self._keys.setdefault((request.prompt_identity, owner), keys)

    def _owner(self, request: EngineRequest) -> tuple[object, ...]:
        if self._shares:
            return ()
        return (request.remote_prefill or request.offer_ticket or request.id,)

    def _hash(self, request: EngineRequest) -> PageKeys:
        # Whatever else decides the contents of pages, or who may see them, belongs in here.
        origin = request.adapter, request.cache_scope, *self._owner(request)
        block = self._start(repr(origin), self._page_size)
        data, size = request.prompt_token_ids.data, BLOCK_PAGES * self._page_size * ID_BYTES
        text = request.tiles[0].start * ID_BYTES if request.tiles else len(data)
        end, known = text - text % size, []
        for offset in range(0, end, size):
            block = self._block_after(block, data[offset : offset + size])
            known += block.keys
        keys = block.continued()
        keys.keys += known
        keys.add(TokenIds(data[end:]), request.tiles, end // ID_BYTES)
        return keys


def _start(origin: str, page_size: int) -> PageKeys:
    return PageKeys(sha256(sha256(origin.encode()).digest()), page_size)


def _block_after(before: PageKeys, data: bytes) -> PageKeys:
    keys = before.continued()
    keys.add(TokenIds(data), [], 0)
    return keys
