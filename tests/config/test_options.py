import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from jaxllm.config.declaring import option_fields
from jaxllm.config.options import EngineOptions
from jaxllm.types.errors import ConfigError


@pytest.mark.parametrize(
    ("name", "value", "wanted"),
    [
        ("model", "", "not blank"),
        ("model", None, "a string"),
        ("model", "a\0b", "NUL"),
        ("revision", 3, "a string"),
        ("dtype", "int8", "bfloat16"),
        ("dtype", np.int8, "bfloat16"),
        ("load_format", "pt", "safetensors"),
        ("tokenizer_mode", ["auto"], "auto"),
        ("max_model_len", 0, "from 1"),
        ("max_model_len", 64.5, "an integer"),
        ("max_num_seqs", True, "an integer"),
        ("max_num_batched_tokens", 2**40, "from 1 to"),
        ("tensor_parallel_size", "2", "an integer"),
        ("seed", 2**64, "from -"),
        ("enable_prefix_caching", "false", "True or False"),
        ("gpu_memory_utilization", 90, "at most 1"),
        ("gpu_memory_utilization", 0, "above 0"),
        ("gpu_memory_utilization", float("nan"), "above 0"),
        ("kv_cache_dtype", "fp8_e5m2", "fp8_e4m3"),
        ("quantization", "hqq", "one of fp8"),
        ("hf_overrides", '{"vocab_size": 8}', "a dict"),
        ("hf_overrides", lambda config: config, "a dict"),
        ("block_size", 24, "power of two"),
        ("block_size", 512, "up to 256"),
    ],
)
def test_bad_value_error_names_the_option_its_flag_and_the_rule(name, value, wanted):
    with pytest.raises(ConfigError, match=f"{name} .--{name.replace('_', '-')}.*{wanted}"):
        EngineOptions(**{name: value})


def test_values_become_plain_python():
    options = EngineOptions(
        model=Path("/a"), tokenizer=Path("b"), max_num_seqs=np.int64(4), gpu_memory_utilization=1
    )
    values = options.model, options.tokenizer, options.max_num_seqs, options.gpu_memory_utilization
    assert repr(values) == "('/a', 'b', 4, 1.0)"
    assert pickle.loads(pickle.dumps(options)) == options


def test_dtype_objects_are_taken_by_name():
    import jax.numpy as jnp
    import torch

    for name in ("float16", "bfloat16", "float32"):
        for dtype in (
            getattr(torch, name),
            getattr(jnp, name),
            np.dtype(name),
            np.dtype(name).type,
        ):
            assert EngineOptions(dtype=dtype).dtype == name


def test_unknown_argument_suggests_a_close_name():
    with pytest.raises(ConfigError, match=r"'max_model_length'.*Did you mean 'max_model_len'"):
        EngineOptions.from_arguments(max_model_length=8)


def test_none_means_the_default():
    assert EngineOptions.from_arguments(seed=None, enable_prefix_caching=None) == EngineOptions()


def test_a_tokenizer_cannot_be_both_named_and_skipped():
    with pytest.raises(ConfigError, match=r"--tokenizer.*--skip-tokenizer-init"):
        EngineOptions(tokenizer="a/b", skip_tokenizer_init=True)


def test_host_memory_holds_at_least_the_adapters_on_the_devices():
    EngineOptions(max_loras=4, max_cpu_loras=4)
    with pytest.raises(ConfigError, match=r"--max-cpu-loras\) is 3.*--max-loras\), which is 4"):
        EngineOptions(max_loras=4, max_cpu_loras=3)


def test_fields_describe_each_option():
    described = {option.name: option for option in option_fields(EngineOptions)}
    assert {option.type for option in described.values()} == {bool, int, float, str, dict, list}
    assert described["tensor_parallel_size"].short == "-tp"
    assert (described["max_model_len"].type, described["max_model_len"].default) == (int, None)
    assert "half" in described["dtype"].choices


def test_options_import_nothing_heavy():
    code = "import sys, jaxllm.config.options; print(*sys.modules)"
    root = Path(__file__).parents[2]
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True, cwd=root).split()
    assert not {"jax", "numpy", "transformers", "huggingface_hub"} & set(loaded)
