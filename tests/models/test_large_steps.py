"""A large step runs its last MLP on only the rows that are read. Those still match transformers."""

import pytest

from jaxllm import LLM, LoRARequest
from jaxllm.runtime.stage import Stage
from tests.matching import assert_matches, random_prompt, scored
from tests.tiny_adapters import reference_with_adapter, write_adapter
from tests.tiny_models import reference_model

LIMITS = {"max_num_batched_tokens": 2048, "max_num_seqs": 32, "num_gpu_blocks_override": 400}
# The first step cuts one in two. In the second, which a CPU pads as far, the first ten decode.
PROMPTS = [random_prompt(190 + seed % 7, seed) for seed in range(18)]
# The scored rows fill more than one block.
PARAMS = [scored(3, prompt_logprobs=1 if seed in (1, 4, 10) else None) for seed in range(18)]
SLOW = pytest.mark.slow


@pytest.fixture
def finishes(monkeypatch):
    """How many rows each call finishes."""
    counts, run = [], Stage.run

    def counted(stage, name, *inputs):
        if name.startswith("finish"):
            counts.append(int((inputs[0][:, 1] >= 0).sum()))
        return run(stage, name, *inputs)

    monkeypatch.setattr(Stage, "run", counted)
    return counts


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {}),
        pytest.param("gemma3_text", {"tensor_parallel_size": 2}, marks=SLOW),
        pytest.param("maverick", {"pipeline_parallel_size": 2}, marks=SLOW),
        pytest.param("gemma4_text", {"pipeline_parallel_size": 2}, marks=SLOW),
        pytest.param("mixtral", {}, marks=SLOW),
    ],
)
def test_sampled_and_scored_rows_match(tiny, finishes, family, options):
    with LLM(tiny(family), dtype="float32", **LIMITS, **options) as llm:
        outputs = llm.generate(PROMPTS, PARAMS)
    model = reference_model(tiny(family))
    for output in outputs:
        assert_matches(output, model)
    assert len(finishes) > 1 and sum(finishes) < 3 * 197 + 2 * len(PROMPTS)


@SLOW
def test_batch_invariance_holds_between_large_steps_and_small_ones(tiny, finishes):
    def bits(output):
        return output.outputs[0].logprobs, output.prompt_logprobs

    with LLM(tiny(), batch_invariant=True, enable_prefix_caching=False, **LIMITS) as llm:
        alone = [bits(*llm.generate(*each)) for each in zip(PROMPTS, PARAMS, strict=True)]
        assert not finishes
        assert list(map(bits, llm.generate(PROMPTS, PARAMS))) == alone
    assert finishes


@SLOW
def test_each_row_keeps_its_adapter(tiny, tmp_path, finishes):
    adapter = LoRARequest("one", 1, str(write_adapter(tmp_path, tiny())))
    with LLM(tiny(), dtype="float32", enable_lora=True, **LIMITS) as llm:
        llm.generate(PROMPTS[0], scored(1), lora_request=adapter)  # or the others would go first
        llm.reset_prefix_cache()
        outputs = llm.generate(PROMPTS, PARAMS, lora_request=[None, adapter] * 9)
    models = reference_model(tiny()), reference_with_adapter(tiny(), adapter.lora_path)
    for index, output in enumerate(outputs):
        assert_matches(output, models[index % 2])
    assert finishes


@SLOW
def test_guesses_are_checked_beside_a_long_prompt(tiny, finishes):
    guessing = {"model": str(tiny()), "num_speculative_tokens": 3}
    with LLM(tiny(), dtype="float32", speculative_config=guessing, **LIMITS) as llm:
        outputs = llm.generate(PROMPTS, scored(6))
    model = reference_model(tiny())
    for output in outputs:
        assert_matches(output, model)
    assert max(finishes) > len(outputs)
