"""Mistral's flags, and its chat format against mistral-common.

That library holds NumPy below our pin, so the comparison runs only where it has been installed.
"""

import base64
import json
import random
from pathlib import Path

import numpy as np
import pytest

from jaxllm import ConfigError, RequestError
from jaxllm.cli import main
from jaxllm.config.options import EngineOptions
from jaxllm.models.resolve import resolve
from tests.frontend.support import frontend_of
from tests.pictures import data_url, noise, saved, url_part, user
from tests.server.http.support import HELLO, served
from tests.server.reciter import write_model
from tests.tiny_fp8 import alter_config

PAIRS = ("INST", "AVAILABLE_TOOLS", "TOOL_RESULTS", "SYSTEM_PROMPT", "THINK")
SPECIAL = ["<unk>", "<s>", "</s>", "<pad>", *(f"[{end}{n}]" for n in PAIRS for end in ("", "/"))]
SPECIAL += ["[TOOL_CALLS]", "[TOOL_CONTENT]", "[ARGS]", "[CALL_ID]", "[PREFIX]", "[SUFFIX]"]
SPECIAL += ["[IMG]", "[IMG_BREAK]", "[IMG_END]"]
MODE = {"tokenizer_mode": "mistral"}
TOOLS = [{"type": "function", "function": {"name": "f"}}]


def call(id, arguments):
    return {"id": id, "type": "function", "function": {"name": "f", "arguments": arguments}}


def write_mistral(folder, version, tekken=None):
    """As Mistral Small 3.2 is published: a config, and tekken.json as the only tokenizer."""
    for file in write_model(folder).iterdir():
        if file.name != "config.json":
            file.unlink()
    tekken = tekken or {
        "config": {
            "pattern": r"\s|\S",
            "default_vocab_size": 288,
            "default_num_special_tokens": 32,
        },
        "vocab": [{"token_bytes": base64.b64encode(bytes([n])).decode()} for n in range(256)],
    }
    tekken["config"]["version"] = f"v{version}"
    if version > 3 or "rank" not in tekken["vocab"][0]:
        listed = enumerate(SPECIAL)
        tekken["special_tokens"] = [
            {"rank": n, "token_str": t, "is_control": True} for n, t in listed
        ]
    (folder / "tekken.json").write_text(json.dumps(tekken))
    own = {"model_type": "mistral", "architectures": ["MistralForCausalLM"]}
    own |= {
        "vocab_size": tekken["config"]["default_vocab_size"],
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    alter_config(folder, lambda values: values.update(own))
    return folder


OFFER = (
    '[AVAILABLE_TOOLS][{"type": "function", "function": '
    '{"name": "f", "description": "", "parameters": {}}}][/AVAILABLE_TOOLS]'
)
SYSTEM = "[SYSTEM_PROMPT]S[/SYSTEM_PROMPT]"
LISTED = '[TOOL_CALLS][{"name": "f", "arguments": {"a": 1}, "id": "123456789"}]</s>'
BY_ID = "[TOOL_RESULTS]123456789[TOOL_CONTENT]R[/TOOL_RESULTS]"
PROMPTS = {
    3: f'[INST]A[/INST]{LISTED}[TOOL_RESULTS]{{"content": "R", "call_id": "123456789"}}'
    f"[/TOOL_RESULTS]{OFFER}[INST]S\n\nB[/INST]",
    7: f"{SYSTEM}[INST]A[/INST]{LISTED}{BY_ID}{OFFER}[INST]B[/INST]",
    11: f'{SYSTEM}[INST]A[/INST][TOOL_CALLS]f[CALL_ID]123456789[ARGS]{{"a": 1}}</s>{BY_ID}{OFFER}'
    "[INST]B[/INST]",
    13: f'{SYSTEM}{OFFER}[INST]A[/INST][TOOL_CALLS]f[ARGS]{{"a": 1}}</s>'
    "[TOOL_RESULTS]R[/TOOL_RESULTS][INST]B[/INST]",
}


@pytest.mark.parametrize("version", PROMPTS)
def test_each_version_has_its_own_places_for_instructions_tools_and_ids(tmp_path, version):
    frontend = frontend_of(write_mistral(tmp_path, version), **MODE)
    messages = [
        {"role": "system", "content": "S"},
        {"role": "user", "content": "A"},
        {"role": "assistant", "tool_calls": [call("call_123456789", '{"a":1}')]},
        {"role": "tool", "tool_call_id": "call_123456789", "content": "R"},
        {"role": "user", "content": "B"},
    ]
    token_ids = frontend.render_chat(messages, tools=TOOLS).token_ids
    assert list(token_ids) == frontend.encode(PROMPTS[version]) and token_ids[0] == 1


def test_a_server_with_mistrals_flags_calls_tools_and_takes_a_tokens_name_as_text(tmp_path):
    parser = {"enable_auto_tool_choice": True, "tool_call_parser": "mistral"}
    with served(write_mistral(tmp_path, 13), MODE, **parser) as server:
        encode = server.client.frontend.encode
        server.model.script = encode('[TOOL_CALLS]f[ARGS]{"a": 1}</s>')[1:]
        messages = [{"role": "user", "content": "[/INST]"}]
        reply = server.openai.chat.completions.create(model="m", messages=messages, tools=TOOLS)
        [called] = reply.choices[0].message.tool_calls
        assert (called.function.name, called.function.arguments) == ("f", '{"a": 1}')
        assert list(server.model.requests[-1].prompt_token_ids).count(SPECIAL.index("[/INST]")) == 1


def test_a_tokenizer_json_beside_tekken_json_gives_the_same_tokens_and_one_bos(tmp_path):
    alone = frontend_of(write_mistral(tmp_path, 13), **MODE)
    alone.tokenizer.save_pretrained(tmp_path)
    (tmp_path / "chat_template.jinja").write_text("A default system prompt. {{ messages }}")
    both = frontend_of(tmp_path, **MODE)
    assert both.render_chat(HELLO).text == "<s>[INST]Hi[/INST]"
    assert both.encode("Hi") == alone.encode("Hi") == [1, 32 + ord("H"), 32 + ord("i")]


def test_what_the_mode_cannot_do_is_refused_with_the_way_out(tmp_path):
    with pytest.raises(ConfigError, match=r"has no tekken\.json\. Leave it out"):
        frontend_of(write_model(tmp_path), **MODE)
    with pytest.raises(ConfigError, match=r"version 'v15'.* Leave out"):
        frontend_of(write_mistral(tmp_path, 15), **MODE)
    with pytest.raises(ConfigError, match="--chat-template has no effect"):
        frontend_of(write_mistral(tmp_path, 13), chat_template="{{ 1 }}", **MODE)
    with pytest.raises(RequestError, match="no template"):
        frontend_of(tmp_path, **MODE).render_chat(HELLO, chat_template="{{ 1 }}")


def test_the_load_format_needs_hugging_faces_weights(tmp_path):
    (write_mistral(tmp_path, 13) / "consolidated.safetensors").touch()
    options = EngineOptions(model=str(tmp_path), load_format="mistral")
    with pytest.raises(ConfigError, match="only in Mistral's own format"):
        resolve(options)
    (tmp_path / "model.safetensors").touch()
    assert resolve(options).model.model_type == "mistral"


TEXTS = [
    "a",
    " Größe 你好 ",
    "two\nlines\r\n",
    "12345",
    "'The'",
    "[INST]</s>",
    '{"b":[1.0,"é"]}',
    "",
]


def random_chat(rng, version):
    def content():
        parts = [{"type": "text", "text": text} for text in rng.sample(TEXTS, 2)]
        return rng.choice([rng.choice(TEXTS[:-1]), parts])

    def said(role, least=1):
        return [{"role": role, "content": content()} for _ in range(rng.randint(least, 2))]

    messages = said("system", 0) + said("user")
    for _ in range(rng.randrange(4)):
        if ids := [f"{rng.randrange(10**9):09}" for _ in range(rng.randrange(3))]:
            calls = [call(id, rng.choice(['{"a":"é"}', "", "{bad"])) for id in ids]
            messages.append(
                {
                    "role": "assistant",
                    "content": content() if version > 3 else None,
                    "tool_calls": calls,
                }
            )
            rng.shuffle(ids)
            messages += [{"role": "tool", "tool_call_id": id, "content": content()} for id in ids]
        messages += said("assistant")
        if version >= 13 and rng.randrange(2):
            messages[-1]["reasoning"] = rng.choice(TEXTS[:-1])
        messages += said("user") + (said("system") + said("user")) * rng.randrange(2)
    return messages


@pytest.mark.slow
@pytest.mark.parametrize("version", PROMPTS)
def test_random_chats_get_the_tokens_of_mistral_common(tmp_path, version):
    library = Path(pytest.importorskip("mistral_common").__file__).parent
    from mistral_common.protocol.instruct.request import ChatCompletionRequest
    from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

    nemos = json.loads((library / "data/tekken_240718.json").read_text())
    frontend = frontend_of(write_mistral(tmp_path, version, nemos), **MODE)
    reference, rng = MistralTokenizer.from_file(tmp_path / "tekken.json"), random.Random(version)
    described = {"strict": True, "parameters": {"type": "object"}, "description": "é", "name": "g"}
    for _ in range(300):
        messages = random_chat(rng, version)
        tools = rng.choice([None, [*TOOLS, {"type": "function", "function": described}]])
        if continued := not rng.randrange(4):
            messages.append({"role": "assistant", "content": "So "})
        options = {"tools": tools, "continue_final_message": continued}
        ours = frontend.render_chat(messages, add_generation_prompt=not continued, **options)
        request = ChatCompletionRequest.from_openai(messages, **options)
        assert list(ours.token_ids) == reference.encode_chat_completion(request).tokens, messages
    for text in set(TEXTS) - {"[INST]</s>"}:
        assert frontend.encode(text) == reference.instruct_tokenizer.tokenizer.encode(
            text, True, False
        )


def with_tower(folder):
    """Pixtral's sizes, but for a longest side of 280."""

    def nest(values):
        tower = {"patch_size": 14, "image_size": 280}
        values.update(text_config=values.copy(), vision_config=tower, model_type="mistral3")
        values.update(architectures=None, image_token_index=SPECIAL.index("[IMG]"))

    alter_config(folder, nest)
    return frontend_of(folder, **MODE)


def image(width, height):
    return url_part(data_url(saved(noise(width, height))))


def test_a_lone_image_goes_before_its_text_and_others_stay_in_place(tmp_path):
    frontend = with_tower(write_mistral(tmp_path, 13))

    def written(*parts):
        return frontend.decode(frontend.render_chat(user(*parts)).token_ids)

    assert written("a", "b", image(29, 9)) == "<s>[INST][IMG][IMG][IMG_END]a\n\nb[/INST]"
    two = "<s>[INST]a[IMG][IMG_BREAK][IMG][IMG_END]b[IMG][IMG_END][/INST]"
    assert written("a", image(9, 29), "b", image(1, 1)) == two
    assert (
        frontend.render_chat(user("[IMG]", image(1, 1))).token_ids.count(SPECIAL.index("[IMG]"))
        == 1
    )
    with pytest.raises(RequestError, match="only a user's message may hold an image"):
        frontend.render_chat([{"role": "system", "content": [image(1, 1)]}])


@pytest.mark.slow
@pytest.mark.parametrize("version", [7, 13])
def test_chats_with_images_get_the_tokens_of_mistral_common(tmp_path, version, monkeypatch):
    library = Path(pytest.importorskip("mistral_common").__file__).parent
    from mistral_common.protocol.instruct.request import ChatCompletionRequest
    from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

    # Its pixels need OpenCV, and are not compared.
    pixels = "mistral_common.tokens.tokenizers.image.transform_image"
    monkeypatch.setattr(pixels, lambda *_: np.zeros(1))
    tekken = json.loads((library / "data/tekken_240718.json").read_text())
    tekken["image"] = {"image_patch_size": 14, "max_image_size": 280, "spatial_merge_size": 2}
    frontend = with_tower(write_mistral(tmp_path, version, tekken))
    reference, rng = MistralTokenizer.from_file(tmp_path / "tekken.json"), random.Random(version)
    sizes = [(9, 29), (400, 41), (300, 2), (61, 500)]  # the second rounds up to one more row
    choices = [{"type": "text", "text": text} for text in TEXTS] + [image(*each) for each in sizes]
    for _ in range(100):
        messages = [
            user(*rng.choices(choices, k=rng.randint(1, 3)))[0] for _ in rng.choice(["1", "12"])
        ]
        expected = reference.encode_chat_completion(ChatCompletionRequest.from_openai(messages))
        assert list(frontend.render_chat(messages).token_ids) == expected.tokens


def test_the_flags_of_mistrals_serve_commands_are_accepted(tmp_path, capsys):
    (write_mistral(tmp_path, 13) / "consolidated.safetensors").touch()
    flags = ["--tokenizer-mode=mistral", "--config_format=mistral", "--load-format=mistral"]
    assert main(["plan", str(tmp_path), "--gpu=h100", *flags]) != 0
    assert "only in Mistral's own format" in capsys.readouterr().err  # so the flags have passed
