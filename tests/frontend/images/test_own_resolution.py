"""Token ids and resized pixels for towers that take any shape, against transformers' processors."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from jaxllm import ConfigError, RequestError
from tests import tiny_towers
from tests.frontend.support import frontend_of
from tests.pictures import (
    data_url,
    movie,
    noise,
    pillow_processor,
    saved,
    url_part,
    user,
    with_images,
)

FAMILIES = ["qwen3_vl", "mistral3", "gemma4_clipped"]
SIZES = [(1, 1), (4, 4), (5, 9), (26, 24), (30, 70), (47, 49), (200, 31), (300, 17), (13, 250)]
SIZES += [tuple(size) for size in np.random.default_rng(0).integers(5, 130, (15, 2)).tolist()]


def tower_input(vision, tile):
    """Float [frames, height, width, 3]."""
    shape = (-1, tile.rows * vision.token_side, tile.columns * vision.token_side, 3)
    pixels = np.frombuffer(tile.pixels, np.uint8).reshape(shape)
    return np.array(vision.pixel_levels)[np.arange(3), pixels]


def as_qwen_packs_it(vision, tile):
    frames, side = tower_input(vision, tile), vision.patch_size
    frames = frames.repeat(2 // len(frames), axis=0)
    cut = frames.reshape(2, tile.rows, 2, side, tile.columns, 2, side, 3)
    return np.einsum("trayCbxc->rCabctyx", cut).reshape(4 * tile.num_features, -1)


def assert_same(frontend, prompt, expected):
    vision = frontend.config.model.vision
    assert prompt.token_ids == expected["input_ids"][0].tolist()
    covered = [at for tile in prompt.tiles for at, _ in tile.features_in(0, 10**6)]
    assert covered == [at for at, id in enumerate(prompt.token_ids) if id == vision.token_id]
    theirs = expected["pixel_values"].numpy()
    if "image_grid_thw" in expected:
        ours = np.concatenate([as_qwen_packs_it(vision, tile) for tile in prompt.tiles])
        return np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-6)
    for tile, padded in zip(prompt.tiles, theirs, strict=True):
        [ours] = tower_input(vision, tile)
        if "image_position_ids" in expected:
            ours = ours.reshape(-1, 2, ours.shape[1] // 2, 2, 3).swapaxes(1, 2).reshape(-1, 12)
            padded = padded[: len(ours)]
        else:
            padded = padded.transpose(1, 2, 0)[: ours.shape[0], : ours.shape[1]]
        np.testing.assert_allclose(ours, padded, rtol=0, atol=1e-6)
    return None


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen2_5_vl", {}),
        ("qwen3_vl", {"size": {"shortest_edge": 200, "longest_edge": 200}}),
        ("mistral3", {}),
        ("mistral3", {"size": {"longest_edge": 19}}),
        ("gemma4_clipped", {}),
        pytest.param("gemma4_clipped", {"max_soft_tokens": 140}, marks=pytest.mark.slow),
    ],
)
def test_every_shape_is_resized_as_the_processor_resizes_it(tiny, family, settings):
    folder = tiny(family, max_position_embeddings=512)
    frontend, processor = frontend_of(folder), pillow_processor(folder)
    text = "See {0}\nand {0}".format(tiny_towers.MARKS[family]["image"])
    for size in SIZES:
        images = [noise(*size), noise(20, 23)]
        if family == "mistral3" and max(size) > 19 * min(size):  # its processor leaves no pixel
            continue
        expected = processor(text=text, images=images, return_tensors="pt", **settings)
        assert_same(frontend, frontend.prompt(with_images(text, images, **settings)), expected)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("size", [(4, 4), (30, 11)])
def test_a_chat_and_token_ids_give_what_the_processor_gives(tiny, family, size):
    small = {"size": {"shortest_edge": 16, "longest_edge": 640}} if "qwen" in family else {}
    frontend, processor = frontend_of(tiny(family)), pillow_processor(tiny(family))
    images, words = [noise(*size), noise(4, 4)], {"type": "text", "text": " or "}
    parts = [url_part(data_url(saved(images[0]))), words, {"image_pil": images[1]}]
    chat = frontend.render_chat(user(*parts), mm_processor_kwargs=small)
    theirs = user({"type": "image"}, words, {"type": "image"})
    text = processor.apply_chat_template(theirs, add_generation_prompt=True)
    expected = processor(
        text=text, images=images, add_special_tokens=False, return_tensors="pt", **small
    )
    assert_same(frontend, chat, expected)
    bare = frontend_of(tiny(family), skip_tokenizer_init=True)
    unexpanded = frontend.encode(text, add_special_tokens=False)
    for by, ids in [(frontend, unexpanded), (frontend, chat.token_ids), (bare, chat.token_ids)]:
        assert_same(by, by.prompt(with_images(ids, images, **small)), expected)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_text_with_no_image_may_name_the_placeholder(tiny, family):
    frontend, text = frontend_of(tiny(family)), f"What is {tiny_towers.MARKS[family]['image']}?"
    prompt = frontend.prompt(text)
    assert (prompt.token_ids, prompt.tiles) == (frontend.encode(text), [])


def test_pixels_are_bounded_by_the_file_then_the_engine_then_the_request(tiny, tmp_path):
    folder = shutil.copytree(tiny("qwen2_5_vl"), tmp_path / "model")
    (folder / "processor_config.json").unlink()
    (folder / "preprocessor_config.json").write_text(
        json.dumps({"min_pixels": 16, "max_pixels": 64})
    )

    def tokens(frontend, **settings):
        prompt = frontend.prompt(with_images("<|image_pad|>", noise(40, 40), **settings))
        return prompt.tiles[0].num_features

    assert tokens(frontend_of(folder)) == 4
    frontend = frontend_of(folder, mm_processor_kwargs={"max_pixels": 400})
    assert (tokens(frontend), tokens(frontend, max_pixels=144)) == (25, 9)
    assert tokens(frontend, images_kwargs={"size": {"longest_edge": 256}}) == 16
    with pytest.raises(RequestError, match=r"takes 100 tokens.*at most 70.*--mm-processor-kwargs"):
        tokens(frontend, max_pixels=1600)


@pytest.mark.parametrize(
    ("family", "text", "size", "settings", "message"),
    [
        ("qwen3_vl", "<|image_pad|>", (402, 2), {}, "no side over 200 times the other"),
        ("qwen3_vl", "<|image_pad|>" * 2, (9, 9), {}, r"2 <\|image_pad\|> placeholder.* 1 image"),
        ("qwen3_vl", "<|image_pad|><|video_pad|>", (9, 9), {}, "1 .*placeholder.* 0 video"),
        ("qwen3_vl", [261] * 3, (9, 9), {}, "run of 4 tokens of id 261.*has 3"),
        ("qwen3_vl", "<|image_pad|>", (9, 9), {"max_pixels": 0}, "max_pixels.* from 1"),
        ("qwen3_vl", "<|image_pad|>", (9, 9), {"size": 5}, "size.*dict of shortest_edge"),
        ("qwen3_vl", "<|image_pad|>", (9, 9), {"do_resize": False}, "takes only min_pixels"),
        ("mistral3", [259] * 4 + [261], (8, 8), {}, "run of 4 tokens"),
        ("gemma4_clipped", "<|image|>", (9, 9), {"max_soft_tokens": 100}, "one of 70, 140"),
        ("gemma4_clipped", "<|image|>", (900, 2), {"max_soft_tokens": 140}, "70 along a side"),
    ],
)
def test_a_bad_request_is_refused_with_its_cause(tiny, family, text, size, settings, message):
    with pytest.raises(RequestError, match=message):
        frontend_of(tiny(family)).prompt(with_images(text, noise(*size), **settings))


@pytest.mark.parametrize("kind", ["input_audio", "audio_url"])
def test_audio_is_refused(tiny, kind):
    with pytest.raises(RequestError, match="is audio, which jaxllm runs on no model"):
        frontend_of(tiny("gemma4_clipped")).render_chat(user({"type": kind, kind: {}}))


def test_the_language_model_alone_has_no_tower_and_says_so(tiny):
    frontend = frontend_of(tiny("qwen3_vl"), language_model_only=True)
    assert frontend.config.model.vision is None
    with pytest.raises(RequestError, match="turned off by --language-model-only"):
        frontend.prompt(with_images("<|image_pad|>", noise(9, 9)))


def test_a_processor_for_other_patches_stops_the_start(tiny, tmp_path):
    folder = shutil.copytree(tiny("qwen3_vl"), tmp_path / "model")
    (folder / "processor_config.json").write_text('{"image_processor": {"patch_size": 14}}')
    with pytest.raises(ConfigError, match="patch_size 14 for a vision tower of 2"):
        frontend_of(folder)


@pytest.mark.slow
@pytest.mark.skipif("JAXLLM_TEST_TEMPLATES" not in os.environ, reason="needs JAXLLM_TEST_TEMPLATES")
@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("qwen2_5_vl", "qwen2_5_vl"),
        ("qwen3_vl", "qwen3_vl"),
        ("qwen3_5_vision", "qwen3_5_think"),
        ("qwen3_5_vision", "qwen3_6"),
        ("gemma4_clipped", "gemma4"),
        ("ministral3_vision", "mistral_medium_3_5"),
    ],
)
def test_a_models_own_template_places_its_media_as_in_transformers(tiny, family, name):
    template = Path(os.environ["JAXLLM_TEST_TEMPLATES"], f"{name}.jinja").read_text()
    folder, words = tiny(family, max_position_embeddings=8192), {"type": "text", "text": "And?"}
    ours, theirs = [words, {"image_pil": noise(9, 9)}], [words, {"type": "image"}]
    if "video" in tiny_towers.MARKS[family]:
        ours.append({"type": "video_url", "video_url": {"url": data_url(movie(4))}})
        theirs.append({"type": "video"})

    def chat(parts):
        return [*user(*parts), {"role": "assistant", "content": "So."}, *user(*parts[::-1])]

    prompt = frontend_of(folder).render_chat(chat(ours), chat_template=template)
    options = {"chat_template": template, "add_generation_prompt": True}
    assert prompt.text == pillow_processor(folder).apply_chat_template(chat(theirs), **options)
    assert len(prompt.tiles) == (6 if len(ours) == 3 else 2)
