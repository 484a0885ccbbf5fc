import json
import math
import re
import signal
from subprocess import PIPE

import pytest

from tests.server.harness import CONTEXT, PATIENCE, running
from tests.tiny_models import BOS, byte_token, reference_model

A = byte_token(ord("a"))
ONLY_A = f'--logit-bias={{"{A}": 100}}'


@pytest.fixture(scope="module")
def tokenizer(model):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(model)


@pytest.fixture(scope="module")
def greedy(model):
    import torch

    reference = reference_model(model)

    def tokens(prompt, count):
        ids = list(prompt)
        for _ in range(count):
            ids.append(reference(torch.tensor([ids])).logits[0, -1].argmax().item())
        return ids[len(prompt) :]

    return tokens


def chat_ids(tokenizer, text):
    messages = [{"role": "user", "content": text}]
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]


def json_lines(*records):
    return "\n".join(map(json.dumps, records)).encode()


def test_the_answer_goes_to_stdout_and_its_speed_to_stderr(jaxllm, engine, tokenizer, greedy):
    result = jaxllm(
        "generate", *engine, "Why?", "--temperature=0", "--max-tokens=9", "--ignore-eos"
    )
    expected = tokenizer.decode(greedy(chat_ids(tokenizer, "Why?"), 9), skip_special_tokens=True)
    assert (result.status, result.out) == (0, expected + "\n")
    assert re.match(r"9 tokens, [\d.]+ tokens/s", result.err.splitlines()[-1])


def test_a_length_among_the_overrides_ends_the_answer(jaxllm, engine):
    override = '--override-generation-config={"max_new_tokens": 5}'
    assert jaxllm("generate", *engine, "Why?", ONLY_A, override).out == "aaaaa\n"


@pytest.mark.slow
def test_raw_standard_input_is_one_prompt_that_runs_to_the_limit(jaxllm, engine, tokenizer):
    text = "é\n\n" + "b" * (CONTEXT - 30)
    stdin = f"{text}\n".replace("\n", "\r\n").encode("utf-16")
    record = json.loads(jaxllm("generate", *engine, "--raw", "--json", ONLY_A, stdin=stdin).out)
    assert record["prompt_token_ids"] == tokenizer.encode(text)
    assert record["outputs"][0]["text"] == "a" * 25


def test_only_a_seed_repeats_the_answer(jaxllm, engine):
    def answer(*flags):
        return jaxllm("generate", *engine, "Hi", "--max-tokens=20", "--ignore-eos", *flags).out

    assert answer("--seed=0") == answer("--seed=0")
    assert answer() != answer()


def test_json_lines_come_in_order_and_bad_ones_fail_alone(jaxllm, engine, tokenizer, greedy):
    stdin = json_lines(
        {"id": "slow", "prompt": "One", "max_tokens": 12},
        {"prompt": "Two", "top_p": 5},
        {"messages": [{"role": "user", "content": "One"}], "logprobs": 2},
        {"prompt_token_ids": [BOS, 10**6]},
        {"prompt_token_ids": [BOS, A]},
        {"prompt": "Six", "temperature": 1, "n": 2, "logit_bias": {A: 100}},
        "seven",
    )
    flags = ["--input=-", "--json", "--temperature=0", "--max-tokens=2", "--ignore-eos"]
    result = jaxllm("generate", *engine, *flags, stdin=stdin)
    records = [json.loads(line) for line in result.out.splitlines()]

    assert result.status == 1
    assert [record["line"] for record in records] == [1, 2, 3, 4, 5, 6, 7]
    assert [re.search(r"line (\d)", error)[1] for error in result.errors] == ["2", "4", "7"]
    slow, bad_setting, chat, bad_token, ids, several, _ = records
    assert "top_p" in bad_setting["error"] and "prompt_token_ids" in bad_token["error"]
    expected = greedy(chat_ids(tokenizer, "One"), 12)
    assert (slow["id"], slow["outputs"][0]["token_ids"]) == ("slow", expected)
    assert chat["outputs"][0]["token_ids"] == expected[:2]
    assert chat["outputs"][0]["logprobs"][1][str(expected[1])]["rank"] == 1
    assert ids["outputs"][0]["token_ids"] == greedy([BOS, A], 2)
    assert [output["text"] for output in several["outputs"]] == ["aa", "aa"]


def poison(model):
    model.get_input_embeddings().weight[5] = math.nan


def test_text_answers_are_paragraphs_and_a_failed_one_is_named(jaxllm, engine, tiny):
    stdin = json_lines(
        {"prompt": "One", "max_tokens": 5},
        {"prompt_token_ids": [BOS, 5]},
        {"prompt": "Three", "n": 2},
        {"prompt": "Four", "detokenize": False},
    )
    model = tiny(edit=poison, max_position_embeddings=CONTEXT)
    flags = [f"--model={model}", "--input=-", "--max-tokens=2", ONLY_A]
    result = jaxllm("generate", *engine, *flags, stdin=stdin)
    assert (result.status, result.out) == (1, f"aaaaa\n\naa\n\naa\n\n{A} {A}\n")
    assert len(result.errors) == 1 and "line 2" in result.errors[0]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["a" * 100, "--max-model-len=64"], "max_model_len is 64"),
        (["Hi", "--skip-tokenizer-init"], "--skip-tokenizer-init"),
        (["Hi", "--stop-token-ids=999"], "stop_token_ids"),
        (["not UTF-8: \udcff"], "Unicode"),
    ],
)
def test_a_bad_prompt_is_refused_before_the_weights_load(
    jaxllm, engine, no_loading, flags, message
):
    result = jaxllm("generate", *engine, *flags)
    assert (result.status, result.out) == (1, "")
    assert len(result.errors) == 1 and message in result.errors[0]


@pytest.mark.slow
def test_a_line_is_written_while_later_ones_run_and_ctrl_c_is_quiet(engine, tmp_path):
    path = tmp_path / "prompts.jsonl"
    path.write_bytes(json_lines({"prompt": "Short", "max_tokens": 1}, *[{"prompt": "Long"}] * 99))
    command = ["generate", *engine, "--json", ONLY_A, "--input", path]
    with running(*command, stdout=PIPE, stderr=PIPE, text=True) as process:
        assert json.loads(process.stdout.readline())["outputs"][0]["text"] == "a"
        process.send_signal(signal.SIGINT)
        errors = process.communicate(timeout=PATIENCE)[1]
    assert process.returncode == 130
    assert all(line.startswith("INFO") for line in errors.splitlines()), errors


@pytest.mark.slow
def test_a_closed_pipe_is_quiet(engine):
    with running("generate", *engine, ONLY_A, "Hi", stdout=PIPE, stderr=PIPE, text=True) as process:
        assert process.stdout.read(3) == "aaa"
        process.stdout.close()
        errors = process.stderr.read()
        assert process.wait(PATIENCE) == 141
    assert all(line.startswith("INFO") for line in errors.splitlines()), errors


@pytest.mark.slow
def test_an_answer_ends_at_the_length_that_the_engine_chose(jaxllm, engine):
    lines = json_lines({"prompt_token_ids": [A] * 40}, {"prompt_token_ids": [A] * 48})
    flags = ("--max-model-len=auto", "--num-gpu-blocks-override=3", "--ignore-eos", "--json")
    result = jaxllm("generate", *engine, *flags, "--input=-", stdin=lines)
    fits, too_long = map(json.loads, result.out.splitlines())
    assert len(fits["outputs"][0]["token_ids"]) == 8 and "48" in too_long["error"]


@pytest.mark.slow
def test_structured_output_can_be_set_by_flag_and_by_line(jaxllm, engine):
    lines = json_lines({"prompt": "Hi"}, {"prompt": "Hi", "structured_outputs": {"regex": "x{3}"}})
    flag = ("--structured-outputs.choice+", "yes,no")
    result = jaxllm("generate", *engine, *flag, "--input=-", stdin=lines)
    assert result.out in ("yes\n\nxxx\n", "no\n\nxxx\n")
