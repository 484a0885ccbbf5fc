"""Decodes chosen frames of a video file with PyAV, within limits on its size and on the time."""

import io
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any

from PIL import Image

from jaxllm.frontend.images import limits
from jaxllm.types.errors import RequestError

# FFmpeg would also open playlists, which name other files and URLs, and hundreds of rare codecs.
_CODECS = ("h264", "hevc", "vp8", "vp9", "av1", "mpeg4", "mjpeg")
_FIRST_BOXES = (b"ftyp", b"moov", b"mdat", b"wide", b"free")  # of an MP4 or QuickTime file
_DECODERS = ",".join([*_CODECS, "libdav1d"])
_THREADS = 4


class VideoFile:
    """A file's bytes. `count` and `fps` are known without decoding a frame."""

    def __init__(self, data: bytes) -> None:
        limits.check_bytes(len(data), limits.MAX_VIDEO_BYTES)
        self._data, self._deadline = data, time.monotonic() + limits.MAX_DECODING_SECONDS
        with self._opened() as stream:
            self.fps = float(stream.average_rate or stream.guessed_rate or 0)
            # A header may lack the count, or be wrong about it.
            packets = stream.container.demux(stream)
            shown = (packet for packet in packets if packet.size and not packet.is_discard)
            self.count = sum(1 for _ in islice(shown, limits.MAX_STORED_FRAMES + 1))
            if self.count < stream.frames and not self._reaches_end(stream):
                raise _undecodable("it ends early")

    def frames(self, indices: Sequence[int]) -> Iterator[Image.Image]:
        """Yield the upright frames at these indices, which are in order and may repeat."""
        left = list(reversed(indices))
        with self._opened() as stream:
            decoder = stream.codec_context
            decoder.thread_type, decoder.thread_count = "AUTO", _THREADS
            for index, frame in enumerate(stream.container.decode(stream)):
                if time.monotonic() > self._deadline:
                    raise RequestError(
                        f"Decoding it took over {limits.MAX_DECODING_SECONDS:g} s. Shorten it, or "
                        "scale it down."
                    )
                while left and left[-1] == index:
                    left.pop()
                    yield frame.to_image().rotate(frame.rotation, expand=True)
                if not left:
                    return
        raise _undecodable("it ends early")

    def _reaches_end(self, stream: Any) -> bool:
        """Whether the file holds all that its index names. An edit may also leave frames out."""
        return all(entry.pos + entry.size <= len(self._data) for entry in stream.index_entries[-1:])

    @contextmanager
    def _opened(self) -> Iterator[Any]:
        try:
            import av
        except ImportError:
            raise RequestError(
                "Decoding a video needs PyAV. Install jaxllm with the extra `video`."
            ) from None
        # FFmpeg counts a frame's pixels with their padding.
        options: dict[str, Any] = {"max_pixels": str(2 * limits.MAX_FRAME_PIXELS)}
        options["codec_whitelist"] = _DECODERS
        format = _container_format(self._data)
        try:
            with av.open(io.BytesIO(self._data), "r", format, options) as container:
                if not container.streams.video:
                    raise RequestError("It has no video stream.")
                stream = container.streams.video[0]
                codec = stream.codec_context and stream.codec_context.codec.canonical_name
                if codec not in _CODECS:
                    raise RequestError(
                        f"Its codec is {codec or 'unknown'}. Use one of {', '.join(_CODECS)}."
                    )
                limits.check_frame(stream.codec_context.width, stream.codec_context.height)
                stream.codec_context.options = options  # a later frame may be larger
                yield stream
        except av.FFmpegError as error:
            raise _undecodable(error.strerror or "no cause is given") from None


def _container_format(data: bytes) -> str:
    if data[4:8] in _FIRST_BOXES:
        return "mp4"
    if data[:4] == b"\x1a\x45\xdf\xa3":
        return "matroska"
    if data[:4] == b"RIFF" and data[8:12] == b"AVI ":
        return "avi"
    raise RequestError(
        f"It is not an MP4, QuickTime, WebM, Matroska or AVI file; it starts with {data[:12]!r}. "
        "Save it in one of those formats."
    )


def _undecodable(cause: str) -> RequestError:
    return RequestError(
        f"It cannot be decoded ({cause[:200]}). Check that the file is complete, or save it again."
    )
