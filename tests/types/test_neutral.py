"""What scripts that were written for vLLM pass and import."""

import importlib
from dataclasses import fields

import numpy as np
import pytest

import jaxllm
from jaxllm import ConfigError, RequestError, SamplingParams
from jaxllm.config.options import EngineOptions
from jaxllm.types import neutral


def test_neutral_values_change_nothing():
    options = EngineOptions.from_arguments(
        quantization=None,
        tokenizer_revision=None,
        enable_chunked_prefill=True,
        kv_cache_dtype="auto",
        cpu_offload_gb=0.0,
        swap_space=4,
        offload_num_in_group=np.int64(1),
        lora_dtype="auto",
    )
    assert options == EngineOptions()
    params = SamplingParams(
        structured_outputs=None, best_of=None, spaces_between_special_tokens=True
    )
    params.logits_processors = []
    assert vars(params.clone()) == vars(SamplingParams())


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("cpu_offload_gb", 4),
        ("enable_chunked_prefill", False),
        ("lora_dtype", "float32"),
        ("offload_num_in_group", np.ones(2)),
    ],
)
def test_another_value_of_an_option_is_refused_by_name(name, value):
    with pytest.raises(ConfigError, match=f"{name}=.* is not supported"):
        EngineOptions.from_arguments(**{name: value})


def test_another_value_of_a_setting_is_refused_however_it_is_set():
    with pytest.raises(RequestError, match=r"logits_processors=\['a'\] is not supported"):
        SamplingParams(logits_processors=["a"])
    params = SamplingParams()
    params.spaces_between_special_tokens = False
    with pytest.raises(RequestError, match="spaces_between_special_tokens=False"):
        params.clone()


def test_no_table_hides_a_real_setting():
    for table, owner in [
        (neutral.ENGINE, EngineOptions),
        (neutral.SAMPLING, SamplingParams),
        (neutral.LORA_REQUEST, jaxllm.LoRARequest),
    ]:
        assert not table.keys() & {each.name for each in fields(owner)}


@pytest.mark.parametrize(
    "path",
    [
        "sampling_params.SamplingParams",
        "inputs.TextPrompt",
        "inputs.TokensPrompt",
        "outputs.CompletionOutput",
        "outputs.RequestOutput",
        "logprobs.Logprob",
        "lora.request.LoRARequest",
    ],
)
def test_vllms_import_paths_work(path):
    module, _, name = path.rpartition(".")
    assert getattr(importlib.import_module(f"jaxllm.{module}"), name) is getattr(jaxllm, name)
