"""How large an image or a video may be. Each limit is checked before it is decoded."""

from jaxllm.types.errors import RequestError

MAX_BYTES = 32 << 20
MAX_PIXELS = 1 << 26
MAX_SIDE = 1 << 20  # rows and columns cost memory too, however thin the image

MAX_VIDEO_BYTES = 128 << 20
MAX_FRAME_PIXELS = 4096 * 2304
MAX_STORED_FRAMES = 1 << 18  # over two hours, at 30 a second
MAX_VIDEO_SECONDS = 24 * 3600
MAX_DECODING_SECONDS = 60.0  # for one video


def check_bytes(count: int, most: int = MAX_BYTES) -> None:
    if count > most:
        raise RequestError(
            f"The file is over the limit of {most >> 20} MiB. Scale it down, or compress it more."
        )


def check_frame(width: int, height: int) -> None:
    if width * height > MAX_FRAME_PIXELS:
        raise RequestError(
            f"Its frames have {width} by {height} pixels, and the limit is {MAX_FRAME_PIXELS}. "
            "Scale it down."
        )


def check_length(frames: int, fps: float) -> None:
    if not frames or not fps > 0:
        raise RequestError("It has no frames, or no frame rate. Save it again.")
    if frames > MAX_STORED_FRAMES or frames / fps > MAX_VIDEO_SECONDS:
        raise RequestError(
            f"It has over {MAX_STORED_FRAMES} frames or lasts over {MAX_VIDEO_SECONDS} s, the "
            "limits. Shorten it."
        )


def check_size(width: int, height: int) -> None:
    if not width or not height:
        raise RequestError(f"It is empty: {width} by {height} pixels.")
    if width * height > MAX_PIXELS or max(width, height) > MAX_SIDE:
        raise too_many_pixels(f"{width} by {height}")


def too_many_pixels(found: str) -> RequestError:
    return RequestError(
        f"It has {found} pixels, and the limit is {MAX_PIXELS} in all and {MAX_SIDE} along a side. "
        "Scale it down."
    )
