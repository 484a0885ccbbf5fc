"""A large body is parsed in pieces, and reads as the standard library reads it."""

import json
import random
from collections import deque

import msgspec
import pytest

from jaxllm.server.http import body
from jaxllm.server.http.errors import HttpError


def value(rng, depth):
    kind = rng.randrange(4 if depth else 2)
    if kind == 0:
        return rng.choice([None, True, -1.5, 7, "", 'é,"[{\\🙂' * rng.randrange(9)])
    if kind == 1:
        last = rng.choice([0, 2.5, None, "a,b,c,d", [1, 2, 3], {"a": 1, "b": 2}])
        return [*rng.choices(range(-9, 999), k=rng.randrange(30)), last]
    items = [value(rng, depth - 1) for _ in range(rng.randrange(4))]
    return items if kind == 2 else {f"é{index}": item for index, item in enumerate(items)}


def parsed(data, size):
    return body._parse(deque(data[start : start + size] for start in range(0, len(data), size)))


def test_any_document_reads_alike_however_it_is_cut(monkeypatch):
    monkeypatch.setattr(body, "_BLOCK", 16)
    rng = random.Random(0)
    for _ in range(300):
        document = {"a": value(rng, 5), "b": value(rng, 1)}
        text = json.dumps(document, indent=rng.choice([None, 1]), ensure_ascii=rng.random() < 0.5)
        data = f" {text}\n".encode(rng.choice(["utf-8", "utf-8-sig", "utf-16", "utf-32-be"]))
        assert parsed(data, rng.choice([1, 7, 999])) == document


@pytest.mark.parametrize("wrong", ["1,,2", "1,2,", "1 2", "01", "1e999", '"\\ud800"', "1]"])
def test_a_mistake_in_a_long_list_is_refused(monkeypatch, wrong):
    monkeypatch.setattr(body, "_BLOCK", 16)
    with pytest.raises(HttpError, match="not valid JSON"):
        parsed(f'{{"prompt": [{"5," * 40}{wrong}]}}'.encode(), 99)


@pytest.mark.parametrize(
    "prompt", [[123456] * 600_000, [[123456] * 6000] * 100], ids=["one", "many"]
)
def test_no_call_makes_all_the_ids_of_a_large_body(monkeypatch, prompt):
    sizes, decode = [], msgspec.json.decode

    def counted(data, **how):
        sizes.append(0 if how else len(data))
        return decode(data, **how)

    monkeypatch.setattr(msgspec.json, "decode", counted)
    data = json.dumps({"prompt": prompt}).encode()
    assert parsed(data, 2**16) == {"prompt": prompt}
    assert 0 < max(sizes) < len(data) / 10
