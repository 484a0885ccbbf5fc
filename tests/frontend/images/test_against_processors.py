"""Token ids and pixels, against transformers' processors."""

import json
import shutil

import numpy as np
import pytest

from tests.frontend.support import frontend_of
from tests.pictures import PLACEHOLDERS, data_url, noise, processor_of, saved, url_part, user
from tests.pictures import with_images as given
from tests.tiny_models import BOS

SIZES = [(24, 24), (5, 9), (25, 24), (48, 24), (30, 70), (47, 49), (200, 31), (500, 7), (7, 500)]
SIZES += [tuple(size) for size in np.random.default_rng(0).integers(5, 130, (25, 2)).tolist()]
SCAN = {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 10}


def tower_input(frontend, prompt):
    vision = frontend.config.model.vision
    pixels = np.frombuffer(b"".join(tile.pixels for tile in prompt.tiles), np.uint8)
    pixels = pixels.reshape(-1, vision.tile_size, vision.tile_size, 3)
    return np.array(vision.pixel_levels)[np.arange(3), pixels].transpose(0, 3, 1, 2)


def assert_same(frontend, prompt, expected, tolerance):
    vision = frontend.config.model.vision
    assert prompt.token_ids == expected["input_ids"][0].tolist()
    covered = [tile.start + at for tile in prompt.tiles for at in range(vision.tokens_per_tile)]
    assert covered == [at for at, id in enumerate(prompt.token_ids) if id == vision.token_id]
    theirs = expected["pixel_values"].double().numpy()
    np.testing.assert_allclose(tower_input(frontend, prompt), theirs, rtol=0, atol=tolerance)


def tolerance_of(family):
    """Return the pixel tolerance: torchvision rounds in each direction, and bfloat16 adds more."""
    return 1e-6 if family == "gemma3" else 3 / 127.5


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("gemma3", {}),
        ("gemma3", SCAN),
        ("gemma3", SCAN | {"pan_and_scan_max_num_crops": 7}),
        ("gemma3", SCAN | {"pan_and_scan_min_ratio_to_activate": 1.7}),
        ("llama4_vision", {}),
        ("llama4_vision", {"max_patches": 1}),
        ("llama4_vision", {"max_patches": 16}),
        ("llama4_vision", {"max_patches": 6, "resize_to_max_canvas": True}),
    ],
)
def test_every_shape_is_cut_as_the_processor_cuts_it(tiny, family, settings):
    frontend, processor = frontend_of(tiny(family)), processor_of(tiny(family))
    text = f"See {PLACEHOLDERS[family]}\nand {PLACEHOLDERS[family]}"
    for size in SIZES:
        images = [noise(*size), noise(20, 23)]
        expected = processor(text=text, images=images, return_tensors="pt", **settings)
        prompt = frontend.prompt(given(text, images, **settings))
        assert_same(frontend, prompt, expected, tolerance_of(family))
        assert prompt.text == text


@pytest.mark.parametrize("family", PLACEHOLDERS)
@pytest.mark.parametrize(
    "stored",
    [
        {},
        {
            "image_mean": [0.48, 0.46, 0.41],
            "image_std": [0.27, 0.26, 0.28],
            "rescale_factor": 0.005,
        },
        {"do_normalize": False},
        {"resample": 3},
    ],
)
def test_an_older_processor_file_sets_the_normalization_and_resampling(
    tiny, tmp_path, family, stored
):
    folder = shutil.copytree(tiny(family), tmp_path / "model")
    settings = json.loads((folder / "processor_config.json").read_text())
    older = settings.pop("image_processor") | stored
    (folder / "preprocessor_config.json").write_text(json.dumps(older))
    (folder / "processor_config.json").write_text(json.dumps(settings))
    frontend, text = frontend_of(folder), PLACEHOLDERS[family]
    image = np.resize(np.arange(256, dtype=np.uint8), (24, 24, 3))  # every level in each channel
    if family == "gemma3" and "resample" in stored:
        image = noise(40, 31)
    expected = processor_of(folder)(text=text, images=[image], return_tensors="pt")
    assert_same(frontend, frontend.prompt(given(text, image)), expected, 1e-6)


@pytest.mark.parametrize("family", PLACEHOLDERS)
def test_a_chat_with_images_has_one_bos_and_the_processors_ids(tiny, family):
    frontend, processor = frontend_of(tiny(family)), processor_of(tiny(family))
    first, second = noise(50, 20), noise(9, 9)
    text = {"type": "text", "text": "or"}
    expected = processor.apply_chat_template(
        user({"type": "image", "image": first}, text, {"type": "image", "image": second}),
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
    )
    url = data_url(saved(first))
    for one, two in [
        (url_part(url), {"type": "image_pil", "image_pil": second}),
        ({"image_url": url}, {"image_pil": second}),
        ({"type": "input_image", "image_url": url}, url_part(data_url(saved(second)))),
    ]:
        prompt = frontend.render_chat(user(one, text, two))
        assert_same(frontend, prompt, expected, tolerance_of(family))
        assert prompt.token_ids.count(BOS) == 1
    assert frontend.prompt(given(PLACEHOLDERS[family], first)).token_ids.count(BOS) == 1


@pytest.mark.parametrize(("family", "settings"), [("gemma3", SCAN), ("llama4_vision", {})])
def test_token_ids_give_what_their_text_gives(tiny, tmp_path, family, settings):
    folder = shutil.copytree(tiny(family), tmp_path / "model")
    # As in Gemma's vocabulary, runs of newlines are tokens. They take the ids of unused bytes.
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    for count, unused in enumerate("ýþÿ", 2):
        vocabulary["Ċ" * count] = vocabulary.pop(unused)
    tokenizer["model"]["merges"] = [["Ċ", "Ċ"], ["ĊĊ", "ĊĊ"], ["ĊĊ", "Ċ"]]
    tokenizer["pre_tokenizer"]["use_regex"] = False
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    frontend = frontend_of(folder)
    text = "a\n{0}{0}\n\nb {0}".format(PLACEHOLDERS[family])
    images = [noise(20, 20), noise(21, 20), noise(60, 24)]
    expected = processor_of(folder)(text=text, images=images, return_tensors="pt", **settings)
    expanded = expected["input_ids"][0].tolist()
    assert vocabulary["ĊĊĊĊ" if family == "gemma3" else "ĊĊ"] in expanded
    bare = frontend_of(folder, skip_tokenizer_init=True)
    for by, prompt in [
        (frontend, text),
        (frontend, frontend.encode(text)),
        (frontend, expanded),
        (bare, expanded),
    ]:
        assert_same(
            by, by.prompt(given(prompt, images, **settings)), expected, tolerance_of(family)
        )


@pytest.mark.slow
@pytest.mark.parametrize(("name", "side"), [("gemma-3-4b", 896), ("llama-4-scout", 336)])
def test_photographs_match_the_processor_at_the_real_sizes(configs, name, side):
    from transformers import Gemma3ImageProcessorPil, Llama4ImageProcessor

    settings = {"do_pan_and_scan": True} if side == 896 else {}
    frontend = frontend_of(configs / name, skip_tokenizer_init=True, mm_processor_kwargs=settings)
    vision = frontend.config.model.vision
    processor = Llama4ImageProcessor()
    if side == 896:
        processor = Gemma3ImageProcessorPil(
            size={"height": side, "width": side},
            do_pan_and_scan=True,
            pan_and_scan_min_crop_size=256,
            pan_and_scan_max_num_crops=4,
            pan_and_scan_min_ratio_to_activate=1.2,
        )
    for size in [(4032, 3024), (1080, 1920), (640, 480), (337, 336), (3000, 300), (100, 60)]:
        image = noise(*size)
        expected = processor(image, return_tensors="pt")
        ids = [vision.token_id] * vision.tokens_per_tile * len(expected["pixel_values"])
        expected["input_ids"] = np.array([ids])
        tolerance = tolerance_of("gemma3" if side == 896 else "llama4_vision")
        assert_same(frontend, frontend.prompt(given(ids, image)), expected, tolerance)
