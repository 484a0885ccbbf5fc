import json
import shutil

import pytest

from jaxllm.config.options import EngineOptions
from jaxllm.config.processors import Tiling
from jaxllm.models.resolve import resolve
from jaxllm.types.errors import ConfigError


def resolved(model, **options):
    return resolve(EngineOptions.from_arguments(model=model, **options))


def test_with_images_off_there_is_no_tower_and_its_files_are_not_read(tiny, tmp_path):
    folder = shutil.copytree(tiny("gemma3"), tmp_path / "model")
    (folder / "processor_config.json").write_text("{")
    config = resolved(folder, limit_mm_per_prompt={"image": 0, "video": 0})
    assert config.model.vision is config.images is None


def test_settings_come_from_the_family_then_the_file_then_the_option(tiny, tmp_path):
    folder = shutil.copytree(tiny("llama4_vision"), tmp_path / "model")
    config = resolved(folder, mm_processor_kwargs={"resize_to_max_canvas": True})
    assert config.images.cutting == Tiling(max_patches=4, resize_to_max_canvas=True)
    (folder / "processor_config.json").unlink()
    assert resolved(folder, allowed_local_media_path="").images.cutting.max_patches == 16


@pytest.mark.parametrize(
    ("stored", "message"),
    [
        ({"size": {"height": 48, "width": 48}}, r"size \[48, 48\] for a vision tower of 24"),
        ({"do_resize": False}, "not resized"),
        ({"image_std": [1, 0, 1]}, "image_std"),
        ({"image_mean": [0.5]}, "image_mean"),
        ({"resample": 9}, "resample"),
        ({"pan_and_scan_min_crop_size": 0}, "pan_and_scan_min_crop_size in .*processor_config"),
    ],
)
def test_a_processor_that_cannot_be_followed_stops_the_start(tiny, tmp_path, stored, message):
    folder = shutil.copytree(tiny("gemma3"), tmp_path / "model")
    (folder / "processor_config.json").write_text(json.dumps({"image_processor": stored}))
    with pytest.raises(ConfigError, match=message):
        resolved(folder)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("limit_mm_per_prompt", {"images": 1}, "must give image"),
        ("limit_mm_per_prompt", {"image": -1}, "0 or more"),
        ("limit_mm_per_prompt", {"image": {"cuont": 1}}, "cuont"),
        ("mm_processor_kwargs", {"num_crops": 4}, "takes only do_pan_and_scan"),
        ("allowed_media_domains", "example.org", "a list of strings"),
        ("allowed_media_domains", ["https://example.org"], "no scheme"),
        ("allowed_media_domains", ["*.example.org"], "whole host names"),
        ("allowed_local_media_path", "no/such/folder", "not a folder"),
    ],
)
def test_a_bad_option_stops_the_start(tiny, name, value, message):
    with pytest.raises(ConfigError, match=message):
        resolved(tiny("gemma3"), **{name: value})


def test_what_has_no_effect_is_logged(tiny, caplog):
    caplog.set_level("INFO", "jaxllm")
    resolved(tiny("gemma3"), limit_mm_per_prompt={"image": {"count": 2, "width": 9}, "video": 1})
    resolved(tiny(), mm_processor_kwargs={"max_patches": 2})
    idle = [message.split()[0] for message in caplog.messages if "has no effect" in message]
    assert idle == ["image.width", "video", "mm_processor_kwargs"]
