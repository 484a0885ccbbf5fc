"""A subscriber that applies the KV events in order knows exactly what the prefix cache holds."""

import random

import pytest
from msgspec import msgpack
from msgspec.structs import replace

from jaxllm.engine.ranks import create_scheduler
from jaxllm.types.requests import EngineRequest
from jaxllm.types.token_ids import TokenIds
from jaxllm.types.window import AttentionWindow
from tests.engine.simulator import Rig, SimulatedExecutor, adapter


def request(id_, prompt, max_tokens=1, **more):
    return EngineRequest(
        id=id_, prompt_token_ids=TokenIds.of(prompt), max_tokens=max_tokens, **more
    )


def events_of(log):
    batch = log.take_batch()
    return msgpack.decode(batch)[1] if batch else []


class Subscriber:
    def __init__(self):
        self.held, self.contents, self.media = set(), {}, set()

    def apply(self, events):
        for event in events:
            if event["type"] == "AllBlocksCleared":
                self.held.clear()
                continue
            blocks = {(event["medium"], event["group_idx"], h) for h in event["block_hashes"]}
            if event["type"] == "BlockRemoved":
                assert blocks <= self.held
                self.held -= blocks
                continue
            assert self.held.isdisjoint(blocks)
            self.held |= blocks
            self.media.add(event["medium"])
            parent, size = event["parent_block_hash"], event["block_size"]
            assert len(event["token_ids"]) == size * len(blocks) == size * len(event["extra_keys"])
            for index, own in enumerate(event["block_hashes"]):
                content = parent, event["token_ids"][index * size : (index + 1) * size]
                assert self.contents.setdefault(own, content) == content
                parent = own

    def prefix(self, block):
        parent, tokens = self.contents[block]
        return tokens if parent is None else self.prefix(parent) + tokens


@pytest.mark.parametrize(
    "capacity",
    [
        {},
        {"windows": (None, AttentionWindow(6)), "num_pages": 40},
        {"host_pages": 12},
        {"host_pages": 12, "host_states": 4, "state_rows": 12},
        {"tail_pages": 6},
    ],
    ids=["plain", "windows", "offload", "recurrent", "packed"],
)
def test_events_track_the_cache_through_eviction_preemption_and_resets(capacity):
    rng, rig = random.Random(0), Rig(**{"num_pages": 20} | capacity)
    [log], subscriber = rig.scheduler.log_kv_events(0), Subscriber()
    pools = {"GPU": rig.scheduler._kv_cache.pool}
    if "host_pages" in capacity:
        pools["CPU"] = pools["GPU"].host
    stems, requests = [rng.choices(range(50), k=20) for _ in range(5)], []
    for step in range(400):
        if step % 4 == 0:
            prompt = rng.choice(stems)[: rng.randrange(20)] + rng.choices(range(50), k=5)
            requests.append(request(step, prompt, rng.randint(1, 12)))
            rig.add(requests[-1])
        if step == 200:
            rig.finish()
            assert rig.scheduler.reset_prefix_cache()
        rig.step()
        subscriber.apply(events_of(log))
        assert subscriber.held == {
            (medium, len(key) - 32, int.from_bytes(key[24:32]))
            for medium, pool in pools.items()
            for key in pool._page_of
        }
    rig.finish()
    assert subscriber.media == set(pools)
    texts = [each.prompt_token_ids[:] + rig.answer(each).token_ids for each in requests]
    for prefix in map(subscriber.prefix, subscriber.contents):
        assert any(text[: len(prefix)] == prefix for text in texts)


def test_a_prompt_is_one_event_with_the_fields_of_vllm():
    rig = Rig(max_loras=1)
    [log] = rig.scheduler.log_kv_events(0)
    rig.finish(request(0, list(range(9)), adapter=adapter("sql")))
    [event] = events_of(log)
    assert len(event.pop("block_hashes")) == 2
    assert event == {
        "type": "BlockStored",
        "parent_block_hash": None,
        "token_ids": list(range(8)),
        "block_size": 4,
        "lora_id": None,
        "medium": "GPU",
        "lora_name": "sql",
        "extra_keys": [["sql"], ["sql"]],
        "group_idx": 0,
        "kv_cache_spec_kind": "full_attention",
    }
    rig.scheduler.reset_prefix_cache()
    assert events_of(log) == [{"type": "AllBlocksCleared"}]


def test_each_attention_rank_reports_its_own_pages():
    capacity = replace(SimulatedExecutor().capacity, ranks=2)
    scheduler = create_scheduler(capacity, prefix_caching=True)
    logs = scheduler.log_kv_events(0)
    scheduler.add_all([request(0, [1] * 5), request(1, [2] * 5)])
    scheduler.schedule()
    batches = [msgpack.decode(log.take_batch()) for log in logs]
    assert [rank for _, _, rank in batches] == [0, 1]
    assert sorted(event["token_ids"] for _, [event], _ in batches) == [[1] * 4, [2] * 4]
