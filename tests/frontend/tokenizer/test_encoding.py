"""Text of any length gives transformers' ids, for work that the context bounds."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import pytest
from tokenizers import Regex, pre_tokenizers

from jaxllm.frontend import Overflow
from jaxllm.frontend.tokenizer import Tokenizer, encoding
from jaxllm.types.errors import RequestError
from tests.frontend.support import frontend_of, write_sentencepiece_tokenizer

CONTEXT = 64
SHORT = 2048
PARTS = ["Hello", " world", "world", " ", "  ", "\n", "你好", "。", "é", "123", "'s", "</s>", "🙂"]


@pytest.fixture(scope="module", params=["byte-level", "sentencepiece"])
def frontend(request, smol, tiny, tmp_path_factory):
    if request.param == "byte-level":
        return frontend_of(smol, max_model_len=CONTEXT)
    folder = write_sentencepiece_tokenizer(tmp_path_factory.mktemp("tokenizer"))
    return frontend_of(tiny(vocab_size=512), tokenizer=str(folder), max_model_len=CONTEXT)


@pytest.fixture
def tokenized(monkeypatch):
    """The bytes of each text that reaches the tokenizer."""
    sizes, encode = [], Tokenizer.encode

    def counted(self, text, **options):
        sizes.append(len(text.encode()))
        return encode(self, text, **options)

    monkeypatch.setattr(Tokenizer, "encode", counted)
    monkeypatch.setattr(encoding, "SHORT_TEXT_BYTES", SHORT)
    monkeypatch.setattr(encoding, "PIECE_CHARACTERS", SHORT)
    return sizes


def mixed(seed, count=10_000):
    return "".join(random.Random(seed).choices(PARTS, k=count))


def test_tokenizing_stops_once_a_prompt_cannot_fit(frontend, tokenized):
    with pytest.raises(RequestError, match=f"maximum context length is {CONTEXT} tokens"):
        frontend.prompt("word " * 100_000)
    assert sum(tokenized) <= SHORT


def test_a_long_context_is_filled_in_pieces(tiny, tokenized):
    frontend = frontend_of(tiny(max_position_embeddings=4096))
    with pytest.raises(RequestError, match="maximum context length"):
        frontend.prompt("word " * 100_000)
    assert max(tokenized) == SHORT and sum(tokenized) < 2 * 4096


def test_a_long_text_of_few_tokens_still_fits(smol, tokenized):
    frontend, text = frontend_of(smol, max_model_len=256), "-" * 3000
    assert frontend.prompt(text).token_ids == frontend.tokenizer.encode(text)


@pytest.mark.parametrize("seed", range(4))
def test_either_end_of_a_long_text_has_the_ids_of_the_whole(frontend, tokenized, seed):
    text = mixed(seed)
    whole = frontend.tokenizer.encode(text)
    assert frontend.encode(text, overflow=Overflow.KEEP_FIRST)[:CONTEXT] == whole[:CONTEXT]
    assert frontend.encode(text, overflow=Overflow.KEEP_LAST)[-CONTEXT:] == whole[-CONTEXT:]
    assert sum(tokenized) < len(text.encode()) / 2


@pytest.mark.parametrize("unit", ["a", "0123456789"])
def test_a_long_run_ends_in_the_ids_of_the_whole(smol, tokenized, unit):
    """Where its tokens end depends on where it began."""
    tokenizer = frontend_of(smol, max_model_len=CONTEXT)._tokenizer
    backend = tokenizer.pretrained.backend_tokenizer
    # As Llama 3 does, take digits in threes. The space that each group gets shows where it begins.
    threes = pre_tokenizers.Split(Regex(r"\p{N}{1,3}"), "isolated")
    backend.pre_tokenizer = pre_tokenizers.Sequence([threes, pre_tokenizers.ByteLevel(True)])
    encoder = encoding.TextEncoder(tokenizer, CONTEXT)
    for lead, length in product(["", "See:\n"], range(60_000, 60_003)):
        text = lead + (unit * length)[:length]
        kept = encoder.encode(text, add_special_tokens=False, overflow=Overflow.KEEP_LAST)
        assert kept[-CONTEXT:] == backend.encode(text).ids[-CONTEXT:]
        assert tokenized[-1] < len(text) / 2


@pytest.mark.parametrize("special", [True, False])
@pytest.mark.parametrize("seed", range(4))
def test_all_of_a_long_text_is_tokenized_in_pieces(frontend, tokenized, seed, special):
    text = mixed(seed)
    whole = frontend.tokenizer.encode(text, add_special_tokens=special)
    assert frontend.encode(text, add_special_tokens=special) == whole
    assert max(tokenized) < len(text) / 3


def test_long_texts_take_turns_and_a_short_one_passes_them(tiny, monkeypatch):
    frontend = frontend_of(tiny(max_position_embeddings=4096))
    monkeypatch.setattr(encoding, "SHORT_TEXT_BYTES", SHORT)
    monkeypatch.setattr(encoding, "MAX_BYTES_AT_ONCE", 5000)
    begun, may_end, running, peaks = threading.Semaphore(0), threading.Event(), [], []

    def held(_, text, **options):
        if len(text) > SHORT:
            running.append(text)
            peaks.append(len(running))
            begun.release()
            assert may_end.wait(60)
            running.pop()
        return [5]

    monkeypatch.setattr(Tokenizer, "encode", held)
    with ThreadPoolExecutor(6) as pool:
        results = pool.map(frontend.encode, ["a" * 3000] * 6)
        assert begun.acquire(timeout=60) and begun.acquire(timeout=60)
        assert frontend.encode("hello") == [5]
        may_end.set()
        assert list(results) == [[5]] * 6
    assert max(peaks) == 2
