"""Remembered hashes name pages just as hashing the whole prompt does."""

import random

from msgspec.structs import replace

from jaxllm.engine import page_keys
from jaxllm.engine.page_keys import OpenPrompts, PageKeys
from jaxllm.types.requests import EngineRequest, Tile
from jaxllm.types.token_ids import TokenIds


def request_for(token_ids, **others):
    return EngineRequest(id=0, prompt_token_ids=TokenIds.of(token_ids), max_tokens=1, **others)


def test_hashing_a_prompt_in_blocks_changes_no_page_key(monkeypatch):
    monkeypatch.setattr(page_keys, "REMEMBERED_BLOCKS", 8)
    rng, prompts = random.Random(0), OpenPrompts(page_size=2)
    for _ in range(300):
        token_ids = [int(rng.random() < 0.05) for _ in range(rng.randrange(1, 30))]
        tile = Tile(start=rng.randrange(len(token_ids)), key=rng.randbytes(1), pixels=b"")
        scope, tiles = rng.choice([b"", b"a"]), rng.choice([[], [tile]])
        request, found = request_for(token_ids, cache_scope=scope, tiles=tiles), []
        for block_pages, source in ((3, prompts), (99, OpenPrompts(page_size=2))):
            monkeypatch.setattr(page_keys, "BLOCK_PAGES", block_pages)
            keys = source.keys_of(request).full_pages
            (later := keys.continued()).add(TokenIds.of([5, 6]), [], 2 * len(keys.keys))
            found.append(keys.keys + later.keys)
        assert found[0] == found[1] and len(found[0]) == len(token_ids) // 2 + 1


def test_a_turn_hashes_only_its_end_unless_its_scope_is_another(monkeypatch):
    add, hashed, prompts = PageKeys.add, [], OpenPrompts(page_size=16)
    monkeypatch.setattr(PageKeys, "add", lambda *given: hashed.append(len(given[1])) or add(*given))

    def tokens_hashed(request):
        hashed.clear()
        assert prompts.keys_of(request).full_pages.keys
        return sum(hashed)

    turn = request_for(range(8300))
    assert tokens_hashed(request_for(range(8200))) == 8200
    assert tokens_hashed(turn) == 8300 - 8192
    assert tokens_hashed(replace(turn, cache_scope=b"other")) == 8300
