"""Pictures as people have them, on every route into the frontend."""

import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageFile, ImageOps

from jaxllm.frontend.images.limits import MAX_BYTES
from jaxllm.server.grpc import requests
from jaxllm.server.options import ServerOptions
from jaxllm.types.errors import RequestError
from jaxllm.v1 import inference_pb2 as pb
from tests.pictures import data_url, noise, saved, url_part, user, with_images


def seen(frontend, image):
    return [tile.pixels for tile in frontend.render_chat(user({"image_pil": image})).tiles]


def assert_every_route_shows(frontend, data, expected):
    assert expected.mode == "RGB" and not expected.getexif()
    request = pb.TokenizeRequest(text="<start_of_image>", images=[{"data": data}])
    for prompt in (
        frontend.render_chat(user(url_part(data_url(data)))),
        frontend.prompt(with_images("<start_of_image>", Image.open(io.BytesIO(data)))),
        requests.prompt(frontend, ServerOptions(), request),
    ):
        [tile] = prompt.tiles
        assert tile.pixels == expected.resize((24, 24), Image.Resampling.BILINEAR).tobytes()


def bare(image):
    return Image.fromarray(np.asarray(image.convert("RGB")))


def png_header(width, height):
    data = bytearray(saved(noise(1, 1)))
    data[16:24] = struct.pack(">II", width, height)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    return bytes(data)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_rotation_is_applied(gemma, format, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = saved(noise(24, 16), format, exif=exif)
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
    assert upright.size == ((16, 24) if orientation > 4 else (24, 16))
    assert_every_route_shows(gemma, data, bare(upright))


def test_damaged_exif_does_not_hide_the_picture(gemma):
    image = noise(24, 16)
    assert_every_route_shows(gemma, saved(image, exif=b"Exif\0\0not a TIFF header"), image)


@pytest.mark.parametrize(
    ("mode", "format"),
    [("RGBA", "PNG"), ("RGBA", "WEBP"), ("LA", "PNG"), ("P", "PNG"), ("P", "GIF"), ("L", "PNG")],
)
def test_transparency_is_laid_over_white(gemma, mode, format):
    image, options = noise(24, 24).convert(mode), {"lossless": True, "exact": True}
    colours = np.asarray(image.convert("RGB"))
    if "A" in mode:
        alpha = np.resize(np.uint8([0, 255, 0, 51, 204]), (24, 24))
        image.putalpha(Image.fromarray(alpha))
    else:
        options["transparency"] = key = image.getpixel((0, 0))
        alpha = np.where(np.asarray(image) == key, 0, 255)
    opacity = alpha[..., None] / 255
    expected = np.rint(colours * opacity + 255 * (1 - opacity)).astype(np.uint8)
    assert_every_route_shows(gemma, saved(image, format, **options), Image.fromarray(expected))


@pytest.mark.parametrize(
    ("mode", "format"), [("L", "JPEG"), ("1", "PNG"), ("CMYK", "JPEG"), ("P", "GIF")]
)
def test_other_modes_are_their_rgb_conversions(gemma, mode, format):
    data = saved(noise(30, 20).convert(mode), format)
    assert Image.open(io.BytesIO(data)).mode == mode
    assert_every_route_shows(gemma, data, bare(Image.open(io.BytesIO(data))))


def test_sixteen_bits_are_scaled_and_not_clipped(gemma):
    grey = noise(24, 24).convert("L")
    deep = np.asarray(grey).astype(np.uint16) * 257
    assert_every_route_shows(gemma, saved(Image.fromarray(deep)), bare(grey))
    for form in (deep, Image.fromarray(deep.astype(np.int32)), grey.convert("I")):
        assert seen(gemma, form) == seen(gemma, grey)
    keyed = saved(Image.fromarray(deep), transparency=int(deep[0, 0]))
    whitened = grey.point(lambda level: 255 if level == grey.getpixel((0, 0)) else level)
    assert_every_route_shows(gemma, keyed, bare(whitened))


@pytest.mark.parametrize("format", ["GIF", "PNG", "WEBP"])
def test_an_animation_is_its_first_frame(gemma, format):
    first, second = (noise(24, 24, seed).quantize(16).convert("RGB") for seed in (0, 1))
    data = saved(first, format, save_all=True, append_images=[second], lossless=True)
    assert_every_route_shows(gemma, data, first)


@pytest.mark.parametrize("size", [(1, 1), (50, 1), (22, 3), (3, 22), (1, 100_000), (100_000, 1)])
def test_a_tiny_or_thin_image_is_not_taken_for_channels(gemma, llama, size):
    red = Image.new("RGB", size, "red")
    for form in (red, np.asarray(red), saved(red)):
        assert seen(gemma, form) == [b"\xff\0\0" * 24 * 24]
        assert seen(llama, form)[0].startswith(b"\xff\0\0")


def test_arrays_and_paths_are_images(gemma, tmp_path):
    import torch

    image = noise(30, 20)
    image.save(tmp_path / "a.png")
    array = np.array(image)
    for form in (array, torch.from_numpy(array).permute(2, 0, 1), tmp_path / "a.png"):
        assert seen(gemma, form) == seen(gemma, image)
    batch = gemma.prompt(with_images("<start_of_image>" * 2, np.stack([array, array])))
    assert [tile.pixels for tile in batch.tiles] == seen(gemma, image) * 2


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "GIF"])
def test_a_truncated_file_is_refused(gemma, format):
    data = saved(noise(40, 40), format)
    for length in (0, 3, 20, 100, len(data) // 2, len(data) - 40):
        with pytest.raises(RequestError, match=r"Image 1 of 1: It (cannot be decoded|is not a)"):
            seen(gemma, data[:length])


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: png_header(8193, 8192), "8193 by 8192 pixels, and the limit is 67108864"),
        (lambda: png_header(10_000, 10_000), "10000 by 10000 pixels"),
        (lambda: png_header(60_000, 60_000), "limit is 67108864"),
        (lambda: png_header(1, 2_000_000), "1048576 along a side"),
        (lambda: saved(noise(1, 1)) + bytes(MAX_BYTES), "limit of 32 MiB"),
        (lambda: saved(noise(4, 4), "TIFF"), "not a JPEG, PNG, WebP or GIF"),
        (lambda: Image.new("RGB", (0, 5)), "empty: 0 by 5"),
        (lambda: Image.new("F", (5, 5)), "floats"),
        (lambda: np.zeros((5, 5, 3)), "must be uint8.*got float64"),
        (lambda: np.zeros((5, 5, 5), np.uint8), r"got uint8 \[5, 5, 5\]"),
        (lambda: None, "holds no image"),
    ],
)
def test_what_cannot_be_taken_is_refused_before_decoding(gemma, monkeypatch, make, message):
    image = make()
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda _: pytest.fail("it was decoded"))
    with pytest.raises(RequestError, match=message):
        seen(gemma, image)
