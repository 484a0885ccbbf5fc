"""Integer and FP4 checkpoints compute what transformers does with their dequantized weights."""

import copy

import jax
import pytest

from jaxllm import LLM, LoRARequest
from tests.matching import assert_matches, random_prompt, scored
from tests.matrix.models import PROJECTIONS
from tests.tiny_adapters import STACKS, adapt
from tests.tiny_groups import FORMATS, wide, write_mxfp4

pytestmark = [
    pytest.mark.skipif(jax.device_count() < 8, reason="needs eight devices"),
    pytest.mark.usefixtures("only_used_programs"),
]

LIMITS = {"max_num_batched_tokens": 16, "max_num_seqs": 2, "num_gpu_blocks_override": 64}


def assert_serves(written, tmp_path, targets=None, **options):
    """A prompt alone, and then beside one with an adapter."""
    targets = {"target_modules": PROJECTIONS, "target_parameters": targets}
    adapted = adapt(copy.deepcopy(written.dequantized), tmp_path / "adapter", r=5, **targets)
    requests = [None, LoRARequest("adapter", 1, str(tmp_path / "adapter"))]
    prompts, params = [random_prompt(13), random_prompt(9)], scored(3, prompt_logprobs=3)
    with LLM(written.folder, dtype="float32", enable_lora=True, **LIMITS | options) as llm:
        outputs = llm.generate(prompts[0], params)
        outputs += llm.generate(prompts, params, lora_request=requests)
    for output, model in zip(outputs, [*[written.dequantized] * 2, adapted], strict=True):
        assert_matches(output, model)


def test_parts_of_different_formats_and_orders_match_on_three_devices(tiny, tmp_path):
    source = wide(tiny, "mixtral", num_hidden_layers=1, num_local_experts=3)
    folder, dequantized = FORMATS["gptq-mixed"](source, tmp_path)
    with LLM(folder, dtype="float32", tensor_parallel_size=3, **LIMITS) as llm:
        [output] = llm.generate(random_prompt(13), scored(1, prompt_logprobs=3))
    assert_matches(output, dequantized)


@pytest.mark.slow
@pytest.mark.parametrize("devices", [1, 3])
@pytest.mark.parametrize("name", FORMATS)
def test_each_format_matches_with_and_without_an_adapter(tiny, tmp_path, name, devices):
    source = wide(tiny, "qwen3_moe", num_hidden_layers=2)  # one with experts, and one dense
    written = FORMATS[name](source, tmp_path / "model")
    assert_serves(written, tmp_path, tensor_parallel_size=devices)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "family", "options"),
    [
        ("awq", "qwen2", {"tensor_parallel_size": 5, "fully_sharded_loras": True}),
        ("awq", "phi3", {"tensor_parallel_size": 3}),
        ("gptq-actorder", "phi3", {"tensor_parallel_size": 2, "pipeline_parallel_size": 2}),
        ("gptq-actorder", "mixtral", {"tensor_parallel_size": 3, "enable_expert_parallel": True}),
        ("gptq-actorder", "glm4_moe", {"tensor_parallel_size": 4, "fully_sharded_loras": True}),
        ("mixed", "smollm3", {"tensor_parallel_size": 2, "batch_invariant": True}),
        ("mixed", "scout", {"tensor_parallel_size": 4, "enable_expert_parallel": True}),
        ("modelopt", "granitemoe", {"tensor_parallel_size": 2, "pipeline_parallel_size": 2}),
        ("w4a16", "gemma3_text", {"tensor_parallel_size": 8}),
        ("w8a16", "olmo2", {"tensor_parallel_size": 5}),
    ],
)
def test_formats_match_in_other_families_and_splits(tiny, tmp_path, name, family, options):
    assert_serves(FORMATS[name](wide(tiny, family), tmp_path / "model"), tmp_path, **options)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["awq", "gptq-actorder"])
def test_heads_that_cut_groups_into_pieces_of_eight(tiny, tmp_path, name):
    source = wide(tiny, "qwen2", head_dim=24, num_attention_heads=8)
    assert_serves(FORMATS[name](source, tmp_path / "model"), tmp_path, tensor_parallel_size=7)


@pytest.mark.slow
@pytest.mark.parametrize(("devices", "expert_parallel"), [(1, False), (3, False), (3, True)])
def test_gpt_oss_in_mxfp4_matches_transformers(tiny, tmp_path, devices, expert_parallel):
    written = write_mxfp4(wide(tiny, "gpt_oss", intermediate_size=160), tmp_path / "model")
    split = {"tensor_parallel_size": devices, "enable_expert_parallel": expert_parallel}
    assert_serves(written, tmp_path, STACKS, **split)
