"""Sound deployments raise no alarm, and come nowhere near one."""

from statistics import median

import pytest

from jaxllm.verify.verdicts import GROUP_LIMIT, TOKEN_LIMIT
from tests.tiny_adapters import ATTENTION, LINEARS, STACKS, write_adapter

slow = pytest.mark.slow
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
BF16, DUMMY, EP = "--dtype=bfloat16", "--load-format=dummy", "--enable-expert-parallel"
FP8 = "--quantization=fp8 --kv-cache-dtype=fp8"


def assert_agrees(result, margin=1.5):
    assert result.status == 0, result.departure or result.err
    for replica in result.report["replicas"]:
        assert replica["parts"][-1]["part"] == "serving"
        group, token = (
            max(part[key] or 0 for part in replica["parts"])
            for key in ("worst_group", "worst_token")
        )
        noise = median(part["noise"] for part in replica["parts"] if part["part"] == "layer")
        print(f"A layer's noise: {noise:.3%}. Worst group: {group:.2f}. Worst token: {token:.2f}.")
        assert group < GROUP_LIMIT / margin
        assert token < TOKEN_LIMIT / margin


@slow
@pytest.mark.parametrize(
    ("family", "flags"),
    [
        ("qwen2", f"{BF16} -tp=8 --kv-cache-dtype=fp8"),
        ("gemma3", f"{BF16} -tp=3"),
        ("llama", f"{BF16} --packed-weights=on -sc.method=ngram -sc.num_speculative_tokens=3"),
        ("mixtral", f"{BF16} {FP8} --batch-invariant"),
        ("llama4_vision", f"{BF16} -tp=2 -pp=2 {EP}"),
        ("granitemoe", f"-tp=3 {FP8}"),
        ("mistral", "--dtype=float16 --data-parallel-size=2 -pp=2"),
        ("gemma3", f"{DUMMY} {BF16} -pp=3 --seed=5"),
        ("qwen3_moe", f"{DUMMY} -tp=4 {EP} {FP8}"),
    ],
)
def test_tiny_families(check, tiny, family, flags):
    result = check(tiny(family), *flags.split())
    assert_agrees(result)
    parts = {part["part"] for part in result.report["replicas"][0]["parts"]}
    assert ("tower" in parts) == (family in ("gemma3", "llama4_vision"))


@slow
@pytest.mark.parametrize(
    ("family", "scheme"), [("qwen3_moe", [(32, 32)]), ("mixtral", ["tensor", "static"])]
)
def test_fp8_checkpoints(check, tiny, tmp_path, family, scheme):
    from tests.tiny_fp8 import write_fp8

    assert_agrees(check(write_fp8(tiny(family), tmp_path, *scheme).folder, BF16, "-tp=2"))


@slow
@pytest.mark.parametrize(
    ("name", "family", "flags"),
    [
        ("gptq-mixed", "qwen3_moe", f"{BF16} -tp=3"),
        ("modelopt", "mixtral", f"{BF16} -tp=2 {EP} --kv-cache-dtype=fp8"),
        ("awq", "llama", f"{BF16} -pp=2 --packed-weights=on"),
        ("gpt-oss", "gpt_oss", f"{DUMMY} -tp=3"),
    ],
)
def test_integer_and_fp4_checkpoints(check, tiny, tmp_path, name, family, flags):
    from tests.tiny_groups import FORMATS, wide, write_mxfp4

    folder, _ = FORMATS.get(name, write_mxfp4)(wide(tiny, family), tmp_path)
    assert_agrees(check(folder, *flags.split()))


@slow
def test_more_adapters_than_slots(check, tiny, tmp_path):
    folder = tiny("mixtral")
    targets = {
        "tables": {"target_modules": [*LINEARS, "embed_tokens", "lm_head"], "r": 4},
        "experts": {"target_modules": ATTENTION, "target_parameters": STACKS},
        "attention": {"target_modules": ATTENTION, "seed": 1},
    }
    modules = [f"{n}={write_adapter(tmp_path / n, folder, **each)}" for n, each in targets.items()]
    flags = [BF16, "-tp=2", "--enable-lora", "--max-loras=2", "--fully-sharded-loras"]
    result = check(folder, *flags, "--lora-modules", *modules)
    assert_agrees(result)
    assert {f"the adapter {n!r}" for n in targets} < result.report["replicas"][0]["prompts"].keys()


@slow
def test_what_the_prompts_cannot_reach_is_said(check, tiny):
    flags = [tiny("mistral", sliding_window=110), "--enable-lora", "--skip-tokenizer-init"]
    span, adapters = check(*flags).report["notes"]
    assert "110 tokens that a local layer sees" in span
    assert adapters.startswith("No adapter was checked")
    longer = check(*flags, "--prompt-length=115")
    assert_agrees(longer)
    assert longer.report["notes"] == [adapters]


@pytest.mark.parametrize(
    ("flag", "advice"),
    [
        ("--prompt-length=120", "Lower --prompt-length"),
        ("--prompt-length=0", "at least 4"),
        ("--max-model-len=8", "Raise --max-model-len"),
        ("--block-size=3", "power of two"),
    ],
)
def test_what_cannot_run_is_refused_before_loading(check, tiny, monkeypatch, flag, advice):
    monkeypatch.delattr("jaxllm.verify.run.start_executor")
    result = check(tiny(), flag)
    assert (result.status, result.report["agrees"]) == (1, None)
    assert advice in result.report["reason"]


@slow
@pytest.mark.parametrize("flags", ["--dtype=float32", BF16, f"{BF16} {FP8}"])
def test_real_smol(check, smol, flags):
    assert_agrees(check(smol, *flags.split()))


@slow
def test_real_granite_with_experts_in_fp8(check):
    assert_agrees(check(GRANITE, *FP8.split()))


@pytest.mark.gpu
@pytest.mark.parametrize("flags", ["", FP8])
def test_real_smol_on_the_kernels(check, smol, flags):
    assert_agrees(check(smol, *flags.split(), limits=[]), margin=1)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["llama-3.1-8b", "qwen3-30b-a3b-fp8"])
def test_dummy_weights_at_full_size_on_the_kernels(check, configs, name):
    flags = [DUMMY, "--skip-tokenizer-init", "--max-model-len=4096"]
    assert_agrees(check(configs / name, *flags, limits=[]), margin=1)
