import math

import httpx
import pytest
from grpc import StatusCode

from jaxllm import LLM, SamplingParams
from jaxllm.server.admission.off_loop import lanes_for
from jaxllm.server.grpc import requests
from jaxllm.server.options import ServerOptions
from jaxllm.types.errors import RequestError
from jaxllm.v1 import inference_pb2 as pb
from tests.frontend.support import frontend_of
from tests.pictures import data_url, movie, noise, processor_of, saved, user
from tests.server.harness import refused, scored, serving
from tests.tiny_models import reference_model

MARK, FEATURE = "<start_of_image>", 261
SCAN = {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 10}
IMAGE = noise(44, 20)


def chat(*parts):
    return pb.Chat(messages=[{"role": "user", "parts": {"parts": parts}}])


def test_every_kind_of_prompt_gives_what_python_gives(tiny):
    frontend, data = frontend_of(tiny("gemma3")), saved(IMAGE)
    expected = frontend.render_chat(user("Hi", {"image_pil": IMAGE}), mm_processor_kwargs=SCAN)
    text = expected.text.removeprefix("<s>")
    assert len(expected.tiles) == 3
    for fields in (
        {"chat": chat({"text": "Hi"}, {"image": {"data": data}})},
        {"text": text, "images": [{"url": data_url(data)}]},
        {"token_ids": {"ids": frontend.encode(text)}, "images": [{"data": data}]},
    ):
        request = pb.GenerateRequest(mm_processor_kwargs=SCAN, **fields)
        prompt = requests.prompt(frontend, ServerOptions(), request)
        assert (prompt.token_ids, prompt.tiles) == (expected.token_ids, expected.tiles)
        assert lanes_for(0, requests.image_urls(request)) == lanes_for(0, [""])
    for fields, message in [
        ({"chat": chat({"text": MARK}), "images": [{"data": data}]}, "not for a chat"),
        ({"chat": chat({})}, "part of a message is empty"),
        ({"text": MARK, "images": [{}]}, "image is empty"),
    ]:
        with pytest.raises(RequestError, match=message):
            requests.prompt(frontend, ServerOptions(), pb.GenerateRequest(**fields))


@pytest.mark.slow
def test_a_server_answers_about_an_image_whose_token_is_outside_the_vocabulary(tiny, tmp_path):
    folder = tiny("gemma3", vocab_size=FEATURE)
    inputs = processor_of(folder)(text=f"See {MARK}?", images=[IMAGE], return_tensors="pt", **SCAN)
    token_ids = inputs["input_ids"][0].tolist()
    expected = reference_model(folder)(**inputs).logits[0].log_softmax(1)

    def asking(**image):
        request = scored(f"See {MARK}?", 1, prompt_logprobs=1, repetition_penalty=1.5)
        request.MergeFrom(pb.GenerateRequest(images=[image], mm_processor_kwargs=SCAN))
        return request

    (tmp_path / "a.png").write_bytes(saved(IMAGE))
    with serving(tmp_path, folder, "--limit-mm-per-prompt.image=3") as server:
        stub = server.ready().stub
        assert stub.GetModelInfo(pb.GetModelInfoRequest()).max_images == 3
        for image, message in [
            ({"data": saved(IMAGE)[:300]}, "cannot be decoded"),
            ({"data": bytes(33 << 20)}, "limit of 32 MiB"),
            ({"url": (tmp_path / "a.png").as_uri()}, "--allowed-local-media-path"),
            ({"url": f"http://{server.address}/a.png"}, "--allowed-media-domains"),
        ]:
            assert message in refused(StatusCode.INVALID_ARGUMENT, stub.Generate, asking(**image))
        response = stub.Generate(asking(data=saved(IMAGE)))
        assert MARK in stub.Detokenize(pb.DetokenizeRequest(token_ids=token_ids)).text

    positions = [*response.prompt_logprobs, *response.choices[0].logprobs]
    assert [position.token.token_id for position in positions[:-1]] == token_ids[1:]
    for position, row in zip(positions, expected.tolist(), strict=True):
        for entry in (position.token, *position.top):
            assert entry.logprob == pytest.approx([*row, -math.inf][entry.token_id], abs=1e-3)
    assert "Traceback" not in server.log


@pytest.mark.slow
def test_a_server_answers_about_a_video_as_python_does(tiny, tmp_path):
    folder, data = tiny("qwen3_vl"), movie(12)

    def asking(url):
        return user({"type": "video_url", "video_url": {"url": url}}, "What happens?")

    with LLM(folder, dtype="float32") as llm:
        params = SamplingParams(temperature=0, max_tokens=4)
        [expected] = llm.chat(asking(data_url(data)), params, mm_processor_kwargs={"fps": 4})
    (tmp_path / "a.mp4").write_bytes(data)
    with serving(tmp_path, folder, "--dtype=float32") as server:
        address = f"{server.ready().url}/v1/chat/completions"
        body = {"temperature": 0, "max_tokens": 4, "mm_processor_kwargs": {"fps": 4}}

        def post(url):
            return httpx.post(
                address, json=body | {"messages": asking(url)}, timeout=120, trust_env=False
            )

        for url, message in [
            (data_url(data[:40]), "Video 1 of 1"),
            ((tmp_path / "a.mp4").as_uri(), "--allowed-local-media-path"),
            (f"http://{server.address}/a.mp4", "--allowed-media-domains"),
        ]:
            response = post(url)
            assert response.status_code == 400 and message in response.text
        answer = post(data_url(data)).json()
    assert answer["usage"]["prompt_tokens"] == len(expected.prompt_token_ids)
    assert answer["choices"][0]["message"]["content"] == expected.outputs[0].text
    assert "Traceback" not in server.log
