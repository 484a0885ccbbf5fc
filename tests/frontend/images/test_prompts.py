"""Which images a request carries to the engine, and which requests are refused."""

import asyncio
import threading

import pytest
from msgspec import msgpack

from jaxllm import RequestError, SamplingParams
from jaxllm.engine.messages import Submit
from jaxllm.frontend.images import prompts
from jaxllm.server.admission.off_loop import MAX_IMAGE_REQUESTS_AT_ONCE, OffLoop, lanes_for
from tests.frontend.support import frontend_of
from tests.pictures import noise, user, with_images

A, B = noise(30, 20), noise(11, 40)
MARK, FEATURE = "<start_of_image>", 261
UNREAD = b"not an image"  # to show that a request is refused before any decoding


def tiles(frontend, prompt, **arguments):
    [request] = frontend.start(frontend.prompt(prompt, **arguments), SamplingParams()).requests
    return request.tiles


def test_tiles_keep_the_order_of_their_images(gemma):
    [a], [b] = (tiles(gemma, with_images(MARK, image)) for image in (A, B))
    assert a.key != b.key
    for images, expected in [([A, B], [a, b]), ([B, A], [b, a]), ((A, A), [a, a]), ([], [])]:
        found = tiles(gemma, with_images("x" + MARK * len(images), images))
        assert [(each.key, each.pixels) for each in found] == [(e.key, e.pixels) for e in expected]


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        (with_images(MARK * 2, UNREAD), f"2 {MARK} placeholder.* 1 image"),
        (with_images([259, 259], UNREAD), f"2 {MARK} placeholder.* 1 image"),
        (with_images("Hi", UNREAD), f"0 {MARK} placeholder.* 1 image"),
        (MARK, f"1 {MARK} placeholder.* 0 image"),
        ("<image_soft_token>", "holds <image_soft_token>, which is reserved"),
        (with_images(MARK * 16, [UNREAD] * 16), "at least 256 tokens, but max_model_len is 256"),
        (with_images(MARK + "x" * 240, A), "263 tokens with its images"),
        (with_images(MARK * 1000, [UNREAD] * 1000), "1000 images, and the limit is 999"),
        (with_images(MARK * 2, [A, UNREAD]), "Image 2 of 2: It is not a JPEG"),
        (with_images([FEATURE] * 15, A), "1 tile.*run of 16.*has 15"),
        (with_images([FEATURE] * 8 + [5] + [FEATURE] * 8, A), "run of 16"),
        (with_images([259, 262], A), "from 0 to 261; got 262"),
        (with_images(MARK, A, max_patches=4), "'max_patches', but .* only do_pan_and_scan"),
        (with_images(MARK, A, pan_and_scan_max_num_crops=10**6), "num_crops.*from 1 to 256"),
        (with_images("Hi", None, do_pan_and_scan="yes"), "do_pan_and_scan.*True or False"),
        ({"prompt": "Hi", "multi_modal_data": {"video": [A]}}, "not on videos"),
        ({"prompt": "Hi", "multi_modal_data": {"audio": [A]}}, "has 'audio'"),
        ({"prompt": "Hi", "multi_modal_data": A}, "multi_modal_data must be"),
    ],
)
def test_a_bad_request_is_refused_with_its_cause(gemma, prompt, message):
    with pytest.raises(RequestError, match=message):
        tiles(gemma, prompt)


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("llama", {}, "has no vision tower"),
        ("llama4", {}, "tokenizer lacks the special tokens"),
        ("gemma3", {"limit_mm_per_prompt": {"image": 0}}, "turned off by --limit-mm-per-prompt"),
        ("gemma3", {"limit_mm_per_prompt": {"image": {"count": 1}}}, "2 images.*limit is 1"),
    ],
)
def test_an_engine_that_cannot_take_the_images_says_why(tiny, family, options, message):
    frontend = frontend_of(tiny(family), **options)
    assert tiles(frontend, "Hi") == []
    with pytest.raises(RequestError, match=message):
        frontend.prompt(with_images(MARK * 2, [UNREAD] * 2))
    with pytest.raises(RequestError, match=message):
        frontend.render_chat(user(*[{"image_pil": UNREAD}] * 2))


def test_without_a_tokenizer_the_ids_must_be_expanded(tiny):
    with pytest.raises(RequestError, match=r"run of 16 tokens of id 261.*--skip-tokenizer-init"):
        tiles(frontend_of(tiny("gemma3"), skip_tokenizer_init=True), with_images([259], A))


def test_ids_without_images_are_only_tokens(gemma):
    assert tiles(gemma, [259, FEATURE, 260]) == []


def test_a_feature_token_outside_the_vocabulary_reaches_users_but_not_the_engine(tiny):
    frontend = frontend_of(tiny("gemma3", vocab_size=FEATURE))
    generation = frontend.start(frontend.prompt(with_images(MARK, A)), SamplingParams())
    shown, sent = generation.result().prompt_token_ids, generation.requests[0].prompt_token_ids
    assert shown.count(FEATURE) == 16 and len(sent) == len(shown)
    assert set(sent) == set(shown) - {FEATURE}  # or a repetition penalty would hit another token
    with pytest.raises(RequestError, match="from 0 to 260; got 261"):
        tiles(frontend, shown)


def test_a_requests_settings_override_the_engines_key_by_key(tiny):
    scan = {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 10}
    frontend, fewer = (
        frontend_of(tiny("gemma3"), mm_processor_kwargs=scan),
        "pan_and_scan_max_num_crops",
    )
    prompt = {"prompt": MARK, "multi_modal_data": {"image": B}}
    assert len(tiles(frontend, prompt)) == 5
    assert len(tiles(frontend, prompt, mm_processor_kwargs={fewer: 3})) == 4
    own = prompt | {"mm_processor_kwargs": {fewer: 2}}
    assert len(tiles(frontend, own, mm_processor_kwargs={fewer: 3})) == 3
    chat = frontend.render_chat(user({"image_pil": B}), mm_processor_kwargs={fewer: 2})
    assert len(chat.tiles) == 3


def test_a_template_for_strings_gets_the_placeholders_that_the_text_lacks(gemma):
    template = "{{ messages[0].content }}"
    for text, expected in [("Hi", f"{MARK}\n{MARK}\nHi"), (f"Hi {MARK}", f"{MARK}\nHi {MARK}")]:
        messages = user(text, {"image_pil": A}, {"image_pil": B})
        assert gemma.render_chat(messages, chat_template=template).text == expected


def test_tiles_are_limited_and_samples_send_them_once(gemma, monkeypatch):
    monkeypatch.setattr(prompts, "MAX_TILE_BYTES", 2 * 24 * 24 * 3)
    prompt = gemma.prompt(with_images(MARK * 2, [A, B]))
    requests = gemma.start(prompt, SamplingParams(n=9)).requests
    sent = msgpack.encode(Submit.packed(requests))
    assert [sent.count(tile.pixels) for tile in prompt.tiles] == [1, 1]
    assert msgpack.decode(sent, type=Submit).unpacked() == requests
    with pytest.raises(RequestError, match="take over 3456 bytes"):
        gemma.prompt(with_images(MARK * 3, [A, B, A]))


def test_a_prompt_stops_downloading_after_its_deadline(gemma, monkeypatch):
    monkeypatch.setattr(prompts, "MAX_SECONDS", -1)
    with pytest.raises(RequestError, match="Image 2 of 2: The images before it took"):
        gemma.prompt(with_images(MARK * 2, [A, "data:image/png;base64,"]))


def test_a_part_may_be_written_as_for_transformers(gemma):
    ours, theirs = ({"image_pil": A}, {"type": "image", "image": A})
    assert gemma.render_chat(user(theirs)) == gemma.render_chat(user(ours))


def test_text_does_not_wait_for_images_and_a_cancelled_one_keeps_its_place():
    release, begun = threading.Event(), []

    def slow():
        begun.append(None)
        release.wait()

    async def scenario():
        off_loop, most = OffLoop(), MAX_IMAGE_REQUESTS_AT_ONCE
        calls = [
            asyncio.create_task(off_loop.run(slow, lanes_for(0, [""]))) for _ in range(most + 1)
        ]
        try:
            while len(begun) < most:
                await asyncio.sleep(0.01)
            calls.pop(0).cancel()
            assert await off_loop.run(lambda: "text", lanes_for(0)) == "text"
            await asyncio.sleep(0.1)
            assert len(begun) == most
        finally:
            release.set()
        await asyncio.gather(*calls)

    asyncio.run(asyncio.wait_for(scenario(), 60))
