"""Videos, against transformers' processors, and the files that are refused."""

import io
import sys

import av
import numpy as np
import pytest

from jaxllm import ConfigError, RequestError
from jaxllm.frontend.images import limits
from tests.frontend.images.test_own_resolution import as_qwen_packs_it
from tests.frontend.support import frontend_of
from tests.pictures import data_url, movie, noise, pillow_processor, saved, user

MARK = "<|vision_start|><|video_pad|><|vision_end|>"
ROOMY = {"max_position_embeddings": 2048}


@pytest.fixture(scope="module")
def qwen(tiny):
    return frontend_of(tiny("qwen3_vl", **ROOMY))


def prompt_of(frontend, video, text=MARK, **settings):
    key = "prompt" if isinstance(text, str) else "prompt_token_ids"
    return frontend.prompt({key: text, "multi_modal_data": {"video": video}}, settings)


def frames_of(data):
    with av.open(io.BytesIO(data)) as container:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl"])
@pytest.mark.parametrize(
    ("shape", "settings"),
    [
        ((21, 34, 22, 8), {"fps": 2}),
        ((50, 10, 46, 30), {"fps": 7.5}),
        ((7, 2, 6, 3), {"fps": 30}),
        ((40, 20, 20, 5), {"num_frames": 6, "fps": None}),
        ((3, 8, 8, 24), {"do_sample_frames": False}),
    ],
)
def test_frames_are_sampled_resized_and_timed_as_by_transformers(
    tiny, tmp_path, family, shape, settings
):
    from transformers.video_utils import load_video

    folder, file = tiny(family, **ROOMY), tmp_path / "video.mp4"
    file.write_bytes(movie(*shape))
    frames, facts = load_video(str(file), backend="pyav")
    frontend, text = frontend_of(folder), f"See {MARK}."
    expected = pillow_processor(folder)(
        text=text,
        videos=[frames],
        video_metadata=[facts],
        return_tensors="pt",
        **{"do_sample_frames": True} | settings,
    )
    ids = expected["input_ids"][0].tolist()
    for given in (text, frontend.encode(text), ids):
        prompt = prompt_of(frontend, file, given, **settings)
        assert prompt.token_ids == ids
        ours = [as_qwen_packs_it(frontend.config.model.vision, tile) for tile in prompt.tiles]
        np.testing.assert_allclose(np.vstack(ours), expected["pixel_values_videos"], atol=1e-5)
    if family == "qwen2_5_vl":
        import torch

        times = torch.arange(len(prompt.tiles)) * (3 * expected["second_per_grid_ts"][0])
        assert [tile.time for tile in prompt.tiles] == [None, *times.long().tolist()[1:]]


@pytest.mark.parametrize(
    ("codec", "format"),
    [("libvpx-vp9", "webm"), ("libx265", "matroska"), ("mpeg4", "avi"), ("mjpeg", "mov")],
)
def test_a_file_gives_what_its_frames_give(qwen, codec, format):
    data = movie(12, 32, 16, 4, codec, format)
    frames = frames_of(data)
    expected = prompt_of(qwen, (frames, {"fps": 4}))
    assert prompt_of(qwen, data) == expected and len(expected.tiles) == 3
    taken = [0, 2, 4, 7, 9, 11]
    facts = {"fps": 4, "frames_indices": taken, "total_num_frames": 12}
    assert prompt_of(qwen, [(frames[taken].transpose(0, 3, 1, 2), facts)]) == expected


def test_frames_with_no_metadata_are_all_taken_at_the_rate_of_the_settings(qwen):
    frames = [noise(8, 8, seed) for seed in range(3)]
    prompt = prompt_of(qwen, frames, fps=0.5)
    assert prompt == prompt_of(qwen, np.stack(frames), fps=[0.5])
    assert "<1.0 seconds>" in (text := qwen.decode(prompt.token_ids)) and "<4.0 seconds>" in text


def test_a_video_that_was_filmed_on_its_side_is_turned_upright(qwen):
    data = bytearray(movie(4, 32, 16))
    matrix = data.index(b"tkhd") + 44
    data[matrix : matrix + 20] = np.array([0, 1 << 16, 0, -1 << 16, 0], ">i4").tobytes()
    upright = np.rot90(frames_of(movie(4, 32, 16)), -1, (1, 2))
    assert prompt_of(qwen, bytes(data)) == prompt_of(qwen, (upright, {"fps": 8}))


def test_a_chat_takes_videos_by_url_with_the_guards_of_images(tiny, tmp_path):
    folder, data = tiny("qwen3_vl", **ROOMY), movie(8)
    (tmp_path / "inside").mkdir()
    for name in ("inside/a.mp4", "b.mp4"):
        (tmp_path / name).write_bytes(data)
    frontend = frontend_of(folder, allowed_local_media_path=str(tmp_path / "inside"))

    def chat(url, **options):
        return frontend.render_chat(
            user({"type": "video_url", "video_url": {"url": url}}), **options
        )

    assert chat(data_url(data)) == chat(f"file://{tmp_path}/inside/a.mp4")
    assert chat(data_url(data), chat_template="{{ '' + messages[0].content }}").text == MARK
    with pytest.raises(RequestError, match=r"Video 1 of 1: .*inside --allowed-local-media-path"):
        chat(f"file://{tmp_path}/b.mp4")


def test_the_engine_bounds_the_count_of_videos_and_of_their_frames(tiny):
    folder, data = tiny("qwen3_vl", **ROOMY), movie(40, 8, 8, 4)
    for video, tiles in [({}, 10), ({"num_frames": 6}, 3), ({"num_frames": -1, "fps": 4}, 20)]:
        frontend = frontend_of(folder, media_io_kwargs={"video": video})
        assert len(prompt_of(frontend, data).tiles) == tiles
    with pytest.raises(ConfigError, match="takes only a video's num_frames and fps"):
        frontend_of(folder, media_io_kwargs={"video": {"backend": "opencv"}})
    with pytest.raises(RequestError, match="1 videos, and the limit is 0"):
        prompt_of(frontend_of(folder, limit_mm_per_prompt={"video": 0}), data)
    only_videos = frontend_of(folder, limit_mm_per_prompt={"image": 0, "video": 1})
    assert prompt_of(only_videos, data).tiles


@pytest.mark.parametrize(
    ("make", "settings", "message"),
    [
        (lambda: b"", {}, "not an MP4"),
        (lambda: saved(noise(9, 9)), {}, "not an MP4"),
        (lambda: movie(9, format="mpegts"), {}, "not an MP4"),
        (lambda: movie(9)[:-300], {}, "[Ss]ave it again"),
        (lambda: movie(9, codec="ffv1", format="matroska"), {}, "codec is ffv1"),
        (lambda: movie(9), {"fps": 0}, "fps .* from 0.001"),
        (lambda: movie(9), {"fps": 1, "num_frames": 4}, "both fps and num_frames"),
        (lambda: movie(9), {"max_frames": 5000}, "max_frames .* to 2048"),
        (lambda: 5, {}, "A video must be"),
        (lambda: np.zeros((0, 8, 8, 3), np.uint8), {}, "has 0 frames"),
        (lambda: np.zeros((2, 8, 8, 3), np.float32), {}, "must be uint8"),
        (lambda: ([noise(8, 8)] * 2, {"frames_indices": [1]}), {}, "must be a list of 2"),
        (lambda: ([noise(8, 8)] * 2, {"frames_indices": [0, 10**9]}), {}, "Shorten it"),
    ],
)
def test_a_bad_video_is_refused_with_its_cause(qwen, make, settings, message):
    with pytest.raises(RequestError, match=message):
        prompt_of(qwen, make(), **settings)


def test_a_file_that_was_cut_after_its_index_is_refused(qwen, tmp_path):
    file = tmp_path / "video.mp4"
    with (
        av.open(io.BytesIO(movie(30))) as source,
        av.open(file, "w", options={"movflags": "faststart"}) as copy,
    ):
        stream = copy.add_stream_from_template(source.streams.video[0])
        for packet in filter(lambda each: each.size, source.demux()):
            packet.stream = stream
            copy.mux(packet)
    assert prompt_of(qwen, file).tiles
    with pytest.raises(RequestError, match="cannot be decoded"):
        prompt_of(qwen, file.read_bytes()[: file.stat().st_size // 2])


@pytest.mark.parametrize(
    ("limit", "value", "message"),
    [
        ("MAX_VIDEO_BYTES", 100, "over the limit"),
        ("MAX_FRAME_PIXELS", 34 * 22 - 1, "34 by 22 pixels, and the limit is 747"),
        ("MAX_STORED_FRAMES", 8, "over 8 frames"),
        ("MAX_DECODING_SECONDS", -1, "Decoding it took over"),
    ],
)
def test_each_limit_holds(qwen, monkeypatch, limit, value, message):
    monkeypatch.setattr(limits, limit, value)
    with pytest.raises(RequestError, match=message):
        prompt_of(qwen, movie(9))


def test_a_video_too_long_for_the_context_is_refused_before_it_is_decoded(tiny, monkeypatch):
    decoded = []
    monkeypatch.setattr("jaxllm.frontend.images.videos.decode", lambda x: decoded.append(x) or x)
    with pytest.raises(RequestError, match="take at least 900 tokens, but max_model_len is 256"):
        prompt_of(frontend_of(tiny("qwen2_5_vl")), [noise(12, 12)] * 200)
    assert len(decoded) == 1


def test_without_the_decoder_the_error_names_the_extra(qwen, monkeypatch):
    data = movie(4)
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(RequestError, match="the extra `video`"):
        prompt_of(qwen, data)
