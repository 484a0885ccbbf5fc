import random

import pytest

from jaxllm import SamplingParams
from jaxllm.frontend import Prompt
from jaxllm.frontend.tokenizer.detokenizer import Detokenizer, Pieces
from tests.frontend.support import feed, frontend_of, write_sentencepiece_tokenizer

FRAGMENTS = [
    "Hello",
    " world",
    " ",
    "  ",
    "\n",
    " 你好",
    "世界",
    "🦒",
    "👩‍👩‍👧",
    "é",
    "ß",
    "\ufffd",
    " .",
]


def streamed(frontend, prompt_ids, token_ids, **settings):
    generation = frontend.start(Prompt(prompt_ids), SamplingParams(max_tokens=None, **settings))
    texts = [delta.text for delta in feed(generation, token_ids)]
    assert "".join(texts) == generation.result().outputs[0].text
    return texts


@pytest.fixture(scope="module", params=["strip", "metaspace"])
def sentencepiece(request, tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sentencepiece")
    write_sentencepiece_tokenizer(folder, metaspace=request.param == "metaspace")
    return frontend_of(tiny(vocab_size=330), tokenizer=folder)


def test_a_character_split_over_tokens_comes_whole_and_once(smol_frontend):
    assert streamed(smol_frontend, [100], [10813, 116, 236]) == ["", "", "🦒"]
    assert streamed(smol_frontend, [100], [10813]) == ["\ufffd"]
    text = "长颈鹿 🦒 is très 高, 👩‍👩‍👧!"
    assert "".join(streamed(smol_frontend, [100], smol_frontend.encode(text))) == text


@pytest.mark.parametrize("skip", [True, False])
def test_any_byte_level_tokens_stream_as_they_decode_at_once(smol_frontend, skip):
    tokenizer = smol_frontend.tokenizer
    everything = range(len(tokenizer))
    partial = [token for token in everything if "\ufffd" in smol_frontend.decode([token])]
    pools = [everything, partial, partial, partial, list(tokenizer.added_tokens_decoder)]
    rng = random.Random(0)
    for _ in range(1000):
        ids = [rng.choice(rng.choice(pools)) for _ in range(rng.randint(1, 30))]
        texts = streamed(smol_frontend, [rng.choice([1, 100])], ids, skip_special_tokens=skip)
        assert "".join(texts) == tokenizer.decode(ids, skip_special_tokens=skip)


@pytest.mark.parametrize("skip", [True, False])
def test_sentencepiece_text_streams_as_it_decodes_at_once(sentencepiece, skip):
    tokenizer = sentencepiece.tokenizer
    rng = random.Random(0)
    for _ in range(500):
        prompt = tokenizer.encode("".join(rng.choices([*FRAGMENTS, "</s>"], k=rng.randint(0, 2))))
        text = "".join(rng.choices([*FRAGMENTS, "</s>"], k=rng.randint(1, 10)))
        ids = tokenizer.encode(text, add_special_tokens=False)
        answer = "".join(streamed(sentencepiece, prompt, ids, skip_special_tokens=skip))
        before = tokenizer.decode(prompt, skip_special_tokens=skip)
        assert before + answer == tokenizer.decode(prompt + ids, skip_special_tokens=skip)


def test_the_first_new_word_keeps_its_space(sentencepiece):
    world = sentencepiece.tokenizer.convert_tokens_to_ids("▁world")
    assert sentencepiece.decode([world]) == "world"
    assert streamed(sentencepiece, sentencepiece.encode("Hello"), [world]) == [" world"]


def test_a_broken_byte_token_spoils_nothing_around_it(sentencepiece):
    tokens = ["<0xC3>", "<0x9F>", "<0xF0>", "<0x0A>", "world", "<0xF0>", "<0x9F>"]
    ids = sentencepiece.tokenizer.convert_tokens_to_ids(tokens)
    assert "".join(streamed(sentencepiece, [3], ids)) == "ß\ufffd\nworld\ufffd"


def test_ids_that_the_tokenizer_lacks_add_no_text(sentencepiece):
    assert len(sentencepiece.tokenizer) < 329
    world = sentencepiece.tokenizer.convert_tokens_to_ids("▁world")
    assert streamed(sentencepiece, [3], [329, world, 329]) == ["", " world", ""]


def test_the_work_does_not_grow_with_the_answer(smol_frontend):
    class Counting:
        decoded = 0

        def __getattr__(self, name):
            return getattr(smol_frontend.tokenizer.backend_tokenizer, name)

        def decode(self, ids, **options):
            self.decoded += len(ids)
            return self.__getattr__("decode")(ids, **options)

    backend = Counting()
    detokenizer = Detokenizer(Pieces(backend), [100] * 1000, skip_special_tokens=True)
    never_a_character = [10813] * 1000
    assert "".join(map(detokenizer.add, never_a_character)) == "\ufffd" * 999
    assert backend.decoded <= 3
