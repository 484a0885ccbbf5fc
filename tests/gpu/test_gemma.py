"""Gemma 3 27B at full size, with dummy weights. It needs most of an 80 GB GPU."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

import jax
import pytest

from jaxllm import LLM, SamplingParams
from tests.matching import random_prompt, scored
from tests.pictures import noise, with_images

pytestmark = pytest.mark.gpu

CONTEXT, NEW_TOKENS = 32768, 64
SETTINGS = {"load_format": "dummy", "skip_tokenizer_init": True, "max_num_seqs": 4}


@pytest.fixture(scope="module")
def folder(configs):
    return configs / "gemma-3-27b"


@pytest.fixture(scope="module")
def llm(folder):
    with LLM(folder, max_model_len=CONTEXT + NEW_TOKENS, **SETTINGS) as started:
        yield started


def test_the_answer_depends_on_the_image(llm, folder):
    config = json.loads((folder / "config.json").read_text())
    features = [config["image_token_index"]] * config["mm_tokens_per_image"]
    ids = [2, config["boi_token_index"], *features, config["eoi_token_index"], 100, 200]

    def answer(picture):
        llm.reset_prefix_cache()
        [output] = llm.generate(with_images(ids, [picture]), scored(8), use_tqdm=False)
        assert len(output.outputs[0].token_ids) == 8
        return output.outputs[0].logprobs

    assert answer(noise(640, 480)) == answer(noise(640, 480)) != answer(noise(300, 900))


def test_decoding_a_long_context_holds_under_a_quarter_of_full_attentions_cache(llm, folder):
    params = SamplingParams(max_tokens=NEW_TOKENS, ignore_eos=True)
    before, held = llm._client.stats().num_computed_tokens, []
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(llm.generate, random_prompt(CONTEXT), params, use_tqdm=False)
        while not answer.done():
            stats = llm._client.stats()
            if stats.num_running and stats.num_computed_tokens - before > CONTEXT:
                held.append((stats.num_pages - stats.num_free_pages) / stats.num_pages)
            time.sleep(0.01)
    assert len(answer.result()[0].outputs[0].token_ids) == NEW_TOKENS

    text = json.loads((folder / "config.json").read_text())["text_config"]
    page = (text["num_key_value_heads"], 2, stats.page_size, text["head_dim"])
    cache = sum(array.nbytes for array in jax.live_arrays() if array.shape[1:] == page)
    full = CONTEXT * text["num_hidden_layers"] * 2 * page[0] * page[-1] * 2  # in bfloat16
    print(f"{max(held) * cache / 2**30:.2f} GiB, where full attention holds {full / 2**30:.2f}")
    assert full / 7 < max(held) * cache < full / 4  # one layer in six is global
