"""Decodes an image in any supported form to upright 8-bit RGB over white."""

import io
import reprlib
from typing import Any

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError
from PIL.Image import Transpose

from jaxllm.frontend.images import limits
from jaxllm.types.errors import RequestError

# Of Pillow's other formats, some run outside programs or decode before their size is known.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF")

_TO_UPRIGHT = {
    2: Transpose.FLIP_LEFT_RIGHT,
    3: Transpose.ROTATE_180,
    4: Transpose.FLIP_TOP_BOTTOM,
    5: Transpose.TRANSPOSE,
    6: Transpose.ROTATE_270,
    7: Transpose.TRANSVERSE,
    8: Transpose.ROTATE_90,
}
_NOT_PREMULTIPLIED = {"RGBa": "RGBA", "La": "LA"}
_CHANNELS = (1, 3, 4)


def decode(given: Any) -> Image.Image:
    """Decode a file's bytes, a PIL image or an array. The result may be `given` itself."""
    try:
        image = _opened(given)
        limits.check_size(*image.size)
        image.load()
        rotation = _rotation(image)
        image = _rgb(image)
        return image if rotation is None else image.transpose(rotation)
    except RequestError:
        raise
    except UnidentifiedImageError:
        raise RequestError(
            "It is not a JPEG, PNG, WebP or GIF file, or its header is damaged; it starts with "
            f"{bytes(given[:12])!r}. Save it in one of those formats."
        ) from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise limits.too_many_pixels("too many") from None
    except Exception as error:  # Pillow's plugins raise all kinds
        raise RequestError(
            f"It cannot be decoded ({str(error)[:200] or type(error).__name__}). Check that the "
            "file is complete, or save it again."
        ) from None


def _opened(given: Any) -> Image.Image:
    if isinstance(given, Image.Image):
        return given
    if isinstance(given, bytes | bytearray | memoryview):
        limits.check_bytes(len(given))
        return Image.open(io.BytesIO(given), formats=FORMATS)
    if hasattr(given, "__array__"):
        return _from_array(np.asarray(given))
    raise RequestError(
        "An image must be a PIL image, an array, a file's bytes, a pathlib.Path or a URL; got "
        f"{reprlib.repr(given)}."
    )


def _from_array(array: np.ndarray) -> Image.Image:
    pixels = array[..., None] if array.ndim == 2 else array
    # Channels last comes first, or an image three pixels high would be turned on its side.
    if pixels.ndim == 3 and pixels.shape[2] not in _CHANNELS and len(pixels) in _CHANNELS:
        pixels = pixels.transpose(1, 2, 0)
    if pixels.ndim != 3 or pixels.shape[2] not in _CHANNELS or array.dtype not in ("u1", "u2"):
        raise RequestError(
            "An array must be uint8 or uint16, of shape [height, width] or with 1, 3 or 4 "
            f"channels; got {array.dtype} {list(array.shape)}. Pass pixels that are not normalised."
        )
    limits.check_size(pixels.shape[1], pixels.shape[0])
    if pixels.dtype == np.uint16:
        pixels = (pixels >> 8).astype(np.uint8)
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def _rotation(image: Image.Image) -> Transpose | None:
    try:
        return _TO_UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # viewers, too, show a picture whose metadata is damaged
        return None


def _rgb(image: Image.Image) -> Image.Image:
    if image.mode == "F":
        raise RequestError("Its pixels are floats, of no known range. Convert it to 8 bits.")
    if image.mode.startswith("I"):
        image = _eight_bits(image)
    elif image.mode in _NOT_PREMULTIPLIED:
        image = image.convert(_NOT_PREMULTIPLIED[image.mode])
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    layer = image if image.mode == "RGBA" else image.convert("RGBA")
    page = Image.new("RGB", image.size, "white")
    page.paste(layer, mask=layer)
    return page


def _eight_bits(image: Image.Image) -> Image.Image:
    """Scale a 16-bit image to 8 bits. Pillow's own conversion clips it to nearly all white."""
    levels = np.asarray(image)
    is_deep = image.mode != "I" or levels.max() > 255  # mode I holds either depth
    grey = (levels >> 8 if is_deep else levels).clip(0, 255).astype(np.uint8)
    if "transparency" in image.info:
        grey[levels == image.info["transparency"]] = 255
    return Image.fromarray(grey)
