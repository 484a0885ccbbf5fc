import shlex
import subprocess
import sys

import pytest

from jaxllm.cli import build_parser, flags
from jaxllm.cli.flags import sampling
from jaxllm.config.options import EngineOptions
from tests.server.harness import ROOT


def parse(line):
    return build_parser().parse_args(shlex.split(line))


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("", {}),
        ("--max-model-len 8192", {"max_model_len": 8192}),
        ("--max_model_len=8k", {"max_model_len": 8000}),
        ("--max_model-len 8K", {"max_model_len": 8192}),
        ("--max_num_b 32.3k", {"max_num_batched_tokens": 32300}),
        ("--tensor-parallel 8", {"tensor_parallel_size": 8}),
        ("-tp 2", {"tensor_parallel_size": 2}),
        ("-ep -q fp8", {"enable_expert_parallel": True, "quantization": "fp8"}),
        ("""--hf_overrides '{"a_b": {"c": 1}}'""", {"hf_overrides": {"a_b": {"c": 1}}}),
        (
            "--limit-mm-per-prompt image=4,video=0",
            {"limit_mm_per_prompt": {"image": 4, "video": 0}},
        ),
        ("--limit_mm_per_prompt.image 0", {"limit_mm_per_prompt": {"image": 0}}),
        (
            """--hf-overrides '{"a": {"b": 1}}' --hf-overrides.a.c_d=x.y --hf-overrides.e True""",
            {"hf_overrides": {"a": {"b": 1, "c_d": "x.y"}, "e": True}},
        ),
        ("--allowed-media-domains a.org b.org", {"allowed_media_domains": ["a.org", "b.org"]}),
        ("-tp=2", {"tensor_parallel_size": 2}),
        ("--no-enable-prefix-caching", {"enable_prefix_caching": False}),
        ("--no_enable_prefix", {"enable_prefix_caching": False}),
        ("--no-enable-prefix-caching --enable-prefix-caching", {}),
        ("--gpu-memory-util .5 --dtype half", {"gpu_memory_utilization": 0.5, "dtype": "half"}),
        ("--load_format=dummy --seed -3", {"load_format": "dummy", "seed": -3}),
        ("--model my_org/a_b --revision=v_1=8k", {"model": "my_org/a_b", "revision": "v_1=8k"}),
        ("--chat_template '--a_b {{ c_d }}'", {"chat_template": "--a_b {{ c_d }}"}),
        ("--chat_template=--max_model_len", {"chat_template": "--max_model_len"}),
    ],
)
@pytest.mark.parametrize("command", ["generate", "chat", "serve"])
def test_flags_parse_in_every_form_that_vllm_takes(command, line, expected):
    assert flags.engine_options(parse(f"{command} {line}")) == EngineOptions(**expected)


@pytest.mark.parametrize("prompt", ["snake_case", "--top_k is what?", "-5", "@file"])
def test_a_prompt_is_never_rewritten(prompt):
    assert parse(f"generate --stop a {shlex.quote(prompt)} --raw").prompt == prompt


def test_after_two_dashes_even_a_flag_is_a_prompt():
    assert parse("generate --top_k 1 -- --top_k").prompt == "--top_k"


def test_sampling_flags_become_sampling_params():
    args = parse(
        r"""generate --temp 0 --top_k -1 --stop 'a\n' --stop=--- --stop-token-ids 1,2 """
        """--stop-token-ids 3 --logit-bias '{"4": -5}' --no-skip-special --seed 0 Hello"""
    )
    assert sampling.settings(args) == {
        "temperature": 0,
        "top_k": -1,
        "stop": ["a\\n", "---"],
        "stop_token_ids": [1, 2, 3],
        "logit_bias": {"4": -5},
        "skip_special_tokens": False,
        "seed": 0,
        "max_tokens": None,
    }


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "command"),
        ("serve --max_modl_len 8", "did you mean --max-model-len?"),
        ("serve --max-num 8", "--max-num-seqs, --max-num-batched-tokens"),
        ("serve --max-model-len 1.1K", "whole number"),
        ("serve --dtype int4", "bfloat16"),
        ("serve --kv_cache_dtype fp8_e5m2", "fp8_e4m3"),
        ("serve --hf-overrides a=1", "not JSON"),
        ("serve --hf-overrides [1]", "a dict"),
        ("serve --grpc-port 70000", "--grpc-port"),
        ("serve --gpu-memory-utilization 90", "--gpu-memory-utilization"),
        ("serve a --model b", "Two models"),
        ("generate", "no prompt"),
        ("generate Why not", "quotes"),
        ("generate Hi --input a.txt", "not both"),
        ("generate --input absent.txt", "absent.txt"),
        ("generate Hi --top-p 2", "top_p"),
        ("generate Hi --top-k 0.5", "--top-k"),
        ("generate Hi --logit-bias 4=5", "JSON"),
        ("generate Hi --logprobs 1", "--json"),
        ("generate Hi --raw --chat-template t.jinja", "--raw"),
        ("chat --temperature -1", "temperature"),
        ("chat --prompt-logprobs 1", "unknown flag"),
        ("chat --skip-tokenizer-init", "tokenizer"),
    ],
)
def test_a_mistake_gets_one_line_before_anything_loads(jaxllm, no_loading, line, message):
    result = jaxllm(*shlex.split(line))
    assert result.status in (1, 2) and result.out == ""
    assert result.err.count("\n") == 1 and message in result.err


@pytest.mark.parametrize("line", ["--help", "--version", "generate -h", "chat -h", "serve -h"])
def test_help_imports_neither_jax_nor_transformers(line):
    command = [sys.executable, "-X", "importtime", "-m", "jaxllm", *line.split()]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
    imported = {row.rpartition("|")[2].strip() for row in result.stderr.splitlines()}
    assert "jaxllm" in result.stdout and "argparse" in imported
    assert not imported & {"jax", "transformers", "grpc", "numpy"}


def test_the_options_page_is_current():
    script = "scripts/generate-options-page"
    page = subprocess.check_output([sys.executable, script], cwd=ROOT, text=True)
    assert (ROOT / "docs/options.md").read_text() == page, f"run {script} > docs/options.md"
