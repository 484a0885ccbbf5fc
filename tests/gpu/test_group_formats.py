"""Whole integer and FP4 models on a GPU's kernels, against their dequantized computation."""

import pytest

from tests.gpu.test_fp8 import VOCABULARY, assert_close_on_a_gpu


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "family", "cache", "dtype"),
    [
        ("w4a16", "llama", "auto", "bfloat16"),
        ("awq", "qwen2", "auto", "float16"),
        ("gptq-actorder", "qwen3_moe", "auto", "float16"),
        ("w8a8", "llama", "auto", "bfloat16"),
        ("modelopt", "qwen3_moe", "fp8", "bfloat16"),
        ("mixed", "qwen3_moe", "auto", "bfloat16"),
        ("gpt-oss", "gpt_oss", "auto", "bfloat16"),
    ],
)
def test_logprobs_are_close_to_the_dequantized_models(
    tiny, tmp_path, unlimited_logprobs, name, family, cache, dtype
):
    from tests.tiny_fp8 import calm
    from tests.tiny_groups import FORMATS, wide, write_mxfp4

    unlimited_logprobs(VOCABULARY)
    write = FORMATS.get(name, write_mxfp4)
    assert_close_on_a_gpu(*write(wide(tiny, family, edit=calm), tmp_path / "model"), cache, dtype)
