"""Speculation changes how many steps an answer takes, and nothing else."""

import numpy as np
import pytest

from jaxllm import LLM, ConfigError, SamplingParams
from jaxllm.lora.request import LoRARequest
from jaxllm.models.decoder import Model
from jaxllm.runtime.devices.allocator import Memory
from jaxllm.runtime.planning.budget import GIB
from jaxllm.runtime.planning.fitting import plan_memory
from tests.layouts import config_of, layout_of
from tests.llm.training import compiling_nothing
from tests.matching import assert_matches, log_softmax, random_prompt, reference_logits, scored
from tests.runtime.test_on_a_mesh import held_bytes
from tests.tiny_adapters import reference_with_adapter, write_adapter
from tests.tiny_models import reference_model

LIMITS = {"max_num_seqs": 4, "max_num_batched_tokens": 16, "max_model_len": 128, "block_size": 4}
LIMITS |= {"dtype": "float32", "num_gpu_blocks_override": 400}  # so that they also run on a GPU
NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 3}
NGRAM |= {"prompt_lookup_min": 1}


def drafted_by(folder, tokens=3):
    return {"model": str(folder), "num_speculative_tokens": tokens}


def nearly(model):
    """An `edit` that makes a draft model which is often right."""
    import torch

    generator = torch.Generator().manual_seed(1)
    for weight in model.parameters():
        weight *= 1 + 0.06 * torch.randn(weight.shape, generator=generator)


def few_tokens(model):
    """An `edit` after which answers repeat themselves."""
    model.lm_head.weight[10:] *= 0.05


def acceptance(llm):
    stats = llm._client.stats()
    return stats.num_accepted_tokens / stats.num_draft_tokens


@pytest.mark.parametrize("stages", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_lookup_leaves_greedy_answers_and_their_cached_pages_unchanged(tiny, stages):
    folder = tiny(edit=few_tokens)
    with LLM(folder, speculative_config=NGRAM, pipeline_parallel_size=stages, **LIMITS) as llm:
        outputs = llm.generate([random_prompt(length) for length in (5, 18, 30)], scored(40))
        turn = [*outputs[0].prompt_token_ids, *outputs[0].outputs[0].token_ids]
        outputs += llm.generate({"prompt_token_ids": turn}, scored(8))
        assert 0.05 < acceptance(llm) < 0.95
    assert outputs[-1].num_cached_tokens == 44
    for output in outputs:
        assert_matches(output, reference_model(folder))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "size"), [("llama", 1), ("gemma3_text", 2), ("maverick", 1), ("gpt_oss", 1)]
)
def test_a_model_that_drafts_for_itself_has_every_token_accepted(tiny, family, size):
    """So the draft's cache has no hole: after a chunk, a prefix hit or a whole accepted run."""
    options = {"speculative_config": drafted_by(tiny(family)), "tensor_parallel_size": size}
    with LLM(tiny(family), **options, **LIMITS) as llm:
        outputs = llm.generate([random_prompt(length) for length in (5, 30)], scored(22))
        outputs += llm.generate(random_prompt(30), scored(22))
        llm.sleep()
        llm.wake_up()
        llm.generate(
            random_prompt(9), SamplingParams(n=2, top_p=0.9, max_tokens=20, ignore_eos=True)
        )
        assert acceptance(llm) == 1
    assert outputs[-1].num_cached_tokens == 28
    for output in outputs:
        assert_matches(output, reference_model(tiny(family)))


@pytest.mark.slow
def test_adapters_stops_penalties_and_grammars_answer_as_without_a_draft(tiny, tmp_path):
    adapter = LoRARequest("a", 1, str(folder := write_adapter(tmp_path, tiny())))
    kinds = [
        {"stop_token_ids": list(range(100, 120)), "min_tokens": 5, "logit_bias": {7: 2}},
        {"frequency_penalty": 1, "top_k": 5},
        {"structured_outputs": {"regex": "[a-z]{20}"}},
        {"stop": "e", "n": 3},
    ]
    params = [scored(20), *(SamplingParams(seed=3, max_tokens=40, **kind) for kind in kinds)]
    answers = []
    for speculation in (None, drafted_by(tiny(edit=nearly))):
        with LLM(tiny(), enable_lora=True, speculative_config=speculation, **LIMITS) as llm:
            adapters = [adapter] + [None] * len(kinds)
            outputs = llm.generate([random_prompt(9)] * len(params), params, lora_request=adapters)
            assert not speculation or 0.1 < acceptance(llm) < 0.95
        answers.append(
            [(o.token_ids, o.text, o.stop_reason) for each in outputs for o in each.outputs]
        )
    assert answers[0] == answers[1]
    assert_matches(outputs[0], reference_with_adapter(tiny(), folder))


@pytest.mark.slow
@pytest.mark.parametrize("method", ["draft_model", "ngram"])
def test_sampled_answers_follow_the_models_distribution(tiny, method):
    """Each token's place in transformers' cumulative distribution must be uniform."""
    from scipy.stats import kstest

    def few_and_nearly(model):
        few_tokens(model), nearly(model)

    folder, prompt = tiny(edit=few_tokens), random_prompt(4)["prompt_token_ids"]
    speculation = NGRAM if method == "ngram" else drafted_by(tiny(edit=few_and_nearly))
    params = SamplingParams(n=40, seed=0, temperature=0.3, max_tokens=50, ignore_eos=True)
    with LLM(folder, speculative_config=speculation, **LIMITS) as llm:
        [output] = llm.generate({"prompt_token_ids": prompt}, params)
        assert 0.05 < acceptance(llm) < 0.95
    model, rng = reference_model(folder), np.random.default_rng(0)
    answers = np.array([answer.token_ids for answer in output.outputs])
    logits = np.concatenate(
        [reference_logits(model, [*prompt, *a])[3:-1] for a in answers.tolist()]
    )

    def p_value(temperature):
        chances = np.exp(log_softmax(logits / temperature))
        own = chances[np.arange(answers.size), answers.ravel()]
        likelier = np.where(chances > own[:, None], chances, 0).sum(axis=1)
        return kstest(likelier + own * rng.random(answers.size), "uniform").pvalue

    assert p_value(0.3) > 0.01
    assert max(p_value(0.24), p_value(0.36)) < 1e-4, "the test has no power"


def test_the_memory_check_counts_the_draft_model(tiny):
    options = LIMITS | {"num_gpu_blocks_override": 40, "skip_tokenizer_init": True}
    options |= {"speculative_config": drafted_by(tiny(num_hidden_layers=1))}
    folder, before = tiny("gemma3_text"), held_bytes()
    with LLM(folder, **options):
        held = held_bytes() - before
    layout = layout_of(folder, **options)
    _, [shares] = plan_memory(config_of(folder, **options), layout, Model(layout), Memory(GIB, GIB))
    assert held == {0: shares.weights + shares.kv_cache + shares.state}


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{}, {"pipeline_parallel_size": 2, "packed_weights": "on", "dtype": "bfloat16"}]
)
def test_nothing_compiles_after_warm_up_with_speculation(tiny, monkeypatch, options):
    speculation = NGRAM if options else drafted_by(tiny(), 5)
    monkeypatch.setattr("jaxllm.runtime.start.wants_warm_up", lambda *_: True)
    with (
        LLM(tiny(), speculative_config=speculation, **LIMITS | options) as llm,
        compiling_nothing(),
    ):
        for params in (scored(20), SamplingParams(max_tokens=20, presence_penalty=1, min_tokens=3)):
            llm.generate([random_prompt(length) for length in (1, 3, 20, 40)], params)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (
            {"method": "eagle", "model": "m", "num_speculative_tokens": 2},
            "ngram, draft_model, eagle3, mtp",
        ),
        ({"num_speculative_tokens": 2}, "ngram, draft_model, eagle3, mtp, not None"),
        ({"method": "ngram"}, "num_speculative_tokens must be from 1 to 32, not None"),
        (NGRAM | {"num_speculative_tokens": True}, "from 1 to 32, not True"),
        (NGRAM | {"prompt_lookup_min": 4}, "prompt_lookup_min must be from 1 to 3"),
        (NGRAM | {"model": "m"}, "ngram takes no model"),
        (NGRAM | {"disable_by_batch_size": 8}, "not 'disable_by_batch_size'"),
        (drafted_by("m") | {"draft_tensor_parallel_size": 2}, "split as the main one"),
        (drafted_by("./absent/draft"), "The draft model of --speculative-config: .*absent"),
    ],
)
def test_a_setting_that_cannot_work_is_refused(tiny, given, message):
    with pytest.raises(ConfigError, match=message):
        LLM(tiny(), speculative_config=given)


def test_a_draft_with_another_vocabulary_or_in_a_pipeline_is_refused(tiny):
    with pytest.raises(ConfigError, match=r"vocabulary of 300 .* of 259"):
        LLM(tiny(), speculative_config=drafted_by(tiny(vocab_size=300)))
    with pytest.raises(ConfigError, match="cannot run in a pipeline"):
        LLM(tiny(), speculative_config=drafted_by(tiny()), pipeline_parallel_size=2)
