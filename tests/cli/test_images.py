import json

import pytest

from jaxllm.launch import Client
from tests.pictures import noise, processor_of, user
from tests.server.harness import SMALL
from tests.tiny_models import reference_model


@pytest.fixture
def files(tmp_path):
    for name, size in (("a.png", (40, 20)), ("b.webp", (9, 30))):
        noise(*size).save(tmp_path / name, lossless=True)
    return [tmp_path / "a.png", tmp_path / "b.webp"]


@pytest.mark.slow
def test_generate_and_chat_answer_about_images_as_transformers_does(
    jaxllm, tiny, files, monkeypatch
):
    folder = tiny("gemma3")
    parts = [{"type": "image", "path": str(file)} for file in files]
    inputs = processor_of(folder).apply_chat_template(
        user(*parts, {"type": "text", "text": "Which?"}),
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
    )
    expected = reference_model(folder)(**inputs).logits[0, -1].log_softmax(0)
    flags = [
        f"--model={folder}",
        *SMALL,
        "--max-tokens=1",
        "--image",
        files[0],
        "--image",
        files[1],
    ]

    answer = json.loads(jaxllm("generate", *flags, "--json", "--logprobs=5", "Which?").out)
    assert answer["prompt_token_ids"] == inputs["input_ids"][0].tolist()
    [position] = answer["outputs"][0]["logprobs"]
    for token, entry in position.items():
        assert entry["logprob"] == pytest.approx(expected[int(token)].item(), abs=1e-3)

    sent, stream = [], Client.stream
    monkeypatch.setattr(Client, "stream", lambda c, g: sent.extend(g[0].requests) or stream(c, g))
    stdin = b"Which?\nWhy?\n/clear\nWhich?"
    assert jaxllm("chat", *flags, '--logit-bias={"100": 100}', stdin=stdin).out == "a\n" * 3
    assert sent[0].prompt_token_ids[:] == sent[2].prompt_token_ids[:] == answer["prompt_token_ids"]
    assert sent[0].tiles == sent[1].tiles == sent[2].tiles != []


@pytest.mark.parametrize("command", [["generate", "Hi"], ["chat"]])
def test_a_bad_image_is_reported_before_the_model_loads(jaxllm, no_loading, tiny, files, command):
    files[1].write_bytes(files[0].read_bytes()[:200])
    for family, file, message in [
        ("gemma3", "no-such.png", "Cannot read 'no-such.png'"),
        ("gemma3", files[1], "cannot be decoded"),
        ("llama", files[0], "no vision tower"),
    ]:
        result = jaxllm(*command, f"--model={tiny(family)}", f"--image={file}")
        assert result.status == 1 and message in result.errors[0]


def test_an_image_is_never_left_out_in_silence(jaxllm, no_loading, tiny, files):
    flags = ["generate", f"--model={tiny('gemma3')}", f"--image={files[0]}"]
    assert "0 <start_of_image> placeholder" in jaxllm(*flags, "--raw", "Hi").errors[0]
    assert "--image goes with one PROMPT" in jaxllm(*flags, "--input=-", stdin=b"Hi").errors[0]
