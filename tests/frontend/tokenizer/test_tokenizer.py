import json
import shutil
import subprocess
import sys

import pytest

from jaxllm import ConfigError, RequestError, SamplingParams
from jaxllm.frontend import Prompt
from tests.frontend.support import feed, frontend_of
from tests.tiny_models import BOS, byte_token

HELLO = [{"role": "user", "content": "Hello"}]


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_text_gets_the_ids_of_tokenizer_json(smol, smol_frontend):
    from transformers import TokenizersBackend

    # AutoTokenizer would drop the file's step that splits off digits.
    reference = TokenizersBackend.from_pretrained(smol)
    assert smol_frontend.tokenizer.name_or_path == reference.name_or_path
    for text in ["Hello", " In   1984,\r\n\t🦒\0", "<|im_start|>user", "e\u0301 \ufeff"]:
        assert smol_frontend.encode(text) == reference.encode(text)
        assert smol_frontend.decode(reference.encode(text)) == reference.decode(
            reference.encode(text)
        )


def test_padding_and_truncation_never_reach_a_prompt(model_copy, tiny_frontend):
    truncation = {"direction": "Right", "max_length": 3, "strategy": "LongestFirst", "stride": 0}
    edit_json(model_copy / "tokenizer.json", truncation=truncation)
    frontend = frontend_of(model_copy)
    expected = tiny_frontend.encode("Hello")
    assert frontend.encode("Hello") == expected and len(expected) == 6
    frontend.tokenizer.pad_token = "</s>"
    frontend.tokenizer(["Hello"], padding="max_length", truncation=True, max_length=4)
    assert frontend.encode("Hello") == expected


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-32"])
def test_files_saved_on_windows_read_like_clean_ones(model_copy, tiny_frontend, encoding):
    for file in [*model_copy.glob("*.json"), model_copy / "chat_template.jinja"]:
        file.write_text(file.read_text("utf-8"), encoding, newline="\r\n")
    assert frontend_of(model_copy).render_chat(HELLO) == tiny_frontend.render_chat(HELLO)


@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer_config.json"])
def test_a_damaged_tokenizer_is_refused_with_the_way_out(model_copy, name):
    file = model_copy / name
    file.write_bytes(file.read_bytes()[:100])
    with pytest.raises(ConfigError, match=r"Cannot load the tokenizer.*--tokenizer"):
        frontend_of(model_copy)


def test_a_missing_tokenizer_can_come_from_elsewhere(model_copy, tiny, tiny_frontend):
    (model_copy / "tokenizer.json").unlink()
    with pytest.raises(ConfigError, match="--tokenizer"):
        frontend_of(model_copy)
    assert frontend_of(model_copy, tokenizer=tiny()).encode("Hi") == tiny_frontend.encode("Hi")


def test_code_in_the_repository_never_runs(model_copy, tmp_path):
    marker = tmp_path / "ran"
    (model_copy / "custom.py").write_text(f"open({str(marker)!r}, 'w').close()\nclass Custom: ...")
    edit_json(
        model_copy / "tokenizer_config.json",
        tokenizer_class="Custom",
        auto_map={"AutoTokenizer": [None, "custom.Custom"]},
    )
    with pytest.raises(ConfigError, match="never runs"):
        frontend_of(model_copy, trust_remote_code=True)
    assert not marker.exists()


def test_repository_code_is_not_run_even_when_trusted(model_copy):
    marker = model_copy / "ran"
    (model_copy / "custom.py").write_text(f"open({str(marker)!r}, 'w').close()")
    classes = dict.fromkeys(("AutoConfig", "AutoModelForCausalLM"), "custom.Custom")
    edit_json(model_copy / "config.json", auto_map=classes)
    assert frontend_of(model_copy, trust_remote_code=True).render_chat(HELLO).token_ids
    edit_json(model_copy / "config.json", model_type="custom")
    with pytest.raises(ConfigError, match="type 'custom', which jaxllm does not run"):
        frontend_of(model_copy, trust_remote_code=True)
    assert not marker.exists()


def test_llama_4s_files_load_as_first_published(tiny, tmp_path):
    from transformers.models.llama4.processing_llama4 import chat_template

    folder = shutil.copytree(tiny("llama4"), tmp_path / "model")
    text = json.loads((folder / "config.json").read_text())["text_config"]
    edit_json(folder / "config.json", text_config=text | {"attn_temperature_tuning": 4})
    edit_json(folder / "tokenizer_config.json", tokenizer_class="PreTrainedTokenizer")
    (folder / "chat_template.jinja").write_text(chat_template)
    frontend = frontend_of(folder)
    prompt = frontend.render_chat([{"role": "system", "content": "Be brief."}, *HELLO])
    assert prompt.text == (
        "<s><|header_start|>system<|header_end|>\n\nBe brief.<|eot|>"
        f"<|header_start|>user<|header_end|>\n\n{HELLO[0]['content']}<|eot|>"
        "<|header_start|>assistant<|header_end|>\n\n"
    )
    assert prompt.token_ids == [BOS, *map(byte_token, prompt.text.removeprefix("<s>").encode())]
    with pytest.raises(RequestError, match="image_url"):
        frontend.render_chat([{"role": "user", "content": [{"type": "image"}]}])


def test_without_a_tokenizer_ids_work_and_text_is_refused(model_copy):
    (model_copy / "tokenizer.json").unlink()
    frontend = frontend_of(model_copy, skip_tokenizer_init=True)
    generation = frontend.start(frontend.prompt({"prompt_token_ids": [5]}), SamplingParams())
    feed(generation, [70, 71])
    [answer] = generation.result().outputs
    assert (answer.text, answer.token_ids, frontend.has_chat_template) == ("", [70, 71], False)
    for needs_text in (
        lambda: frontend.prompt("a"),
        lambda: frontend.decode([5]),
        lambda: frontend.render_chat(HELLO),
        lambda: frontend.tokenizer,
        lambda: frontend.start(Prompt([5]), SamplingParams(stop="a")),
    ):
        with pytest.raises(RequestError, match="--skip-tokenizer-init"):
            needs_text()


def test_loading_needs_neither_torch_nor_jax_and_does_not_say_so(tiny):
    script = (
        "import sys; sys.modules['torch'] = sys.modules['jax'] = None\n"
        "from tests.frontend.support import frontend_of\n"
        "print(len(frontend_of(sys.argv[1]).encode('Hello')))"
    )
    done = subprocess.run([sys.executable, "-c", script, tiny()], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("6\n", "")
