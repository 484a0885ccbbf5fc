"""EAGLE-3 heads and MTP layers. A wrong head still gives right text, so logits are compared too."""

import json
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.stats import kstest

from benchmarks.eagle3_reference import Eagle3Reference, draft_logits
from jaxllm import LLM, ConfigError, LoRARequest, SamplingParams
from jaxllm.runtime.drafting import functions
from jaxllm.runtime.drafting.drafter import Drafter
from jaxllm.runtime.drafting.stage import HeadStage
from jaxllm.runtime.executor import DeviceExecutor
from tests.conftest import ON_GPU, gpu_or_slow
from tests.layouts import config_of
from tests.llm.training import compiling_nothing, tensors_of
from tests.matching import (
    CLOSE,
    TOLERANCE,
    assert_matches,
    cosine,
    log_softmax,
    random_prompt,
    reference_logits,
    scored,
)
from tests.tiny_adapters import reference_with_adapter, write_adapter
from tests.tiny_fp8 import alter_config, alter_tensors
from tests.tiny_heads import write_eagle3, write_with_mtp
from tests.tiny_models import reference_model

pytestmark = pytest.mark.usefixtures("only_used_programs")
slow = pytest.mark.slow

LIMITS = {"max_num_seqs": 4, "max_num_batched_tokens": 16, "max_model_len": 128, "block_size": 4}
LIMITS |= {"dtype": "float32", "num_gpu_blocks_override": 400}
MTP = {"method": "mtp", "num_speculative_tokens": 3}
PROMPTS = [random_prompt(length) for length in (1, 7, 21, 30)]


def eagle3(folder, **more):
    return {"method": "eagle3", "model": str(folder), "num_speculative_tokens": 3} | more


def hot(max_tokens=20, **settings):
    """The draws' noise is the same for the head, so that even a random one is often right."""
    return SamplingParams(
        **{"temperature": 2, "seed": 1, "max_tokens": max_tokens, "ignore_eos": True} | settings
    )


def answers(outputs):
    return [[list(each.token_ids) for each in output.outputs] for output in outputs]


@pytest.fixture(scope="module")
def target(tiny):
    return tiny(num_hidden_layers=3)


@pytest.fixture(scope="module")
def head(target, tmp_path_factory):
    return write_eagle3(tmp_path_factory.mktemp("head"), target)


@pytest.fixture
def drafts(monkeypatch):
    """Each draft token's prompt, the tokens that it followed, and the logits it was drawn from."""
    seen, run, draft = [], HeadStage.run, Drafter._draft
    step = SimpleNamespace()

    def noting_chunks(self, chunks):
        step.chunks, step.admissions = chunks, self._admissions
        draft(self, chunks)

    def noting_logits(self, name, *inputs):
        if name.startswith("draft_"):
            program = self.programs[name]
            predict = partial(functions.predict, **program.function.keywords)
            only_logits = lambda head, state, *rest: (state, predict(head, state, *rest)[0])  # noqa: E731
            self.programs._all[f"{name}_logits"] = program._replace(function=only_logits)
            logits, depth = np.asarray(run(self, f"{name}_logits", *inputs)), int(inputs[1])
            state = self._held.state.drafts
            for chunk, row in zip(step.chunks, logits, strict=False):
                if depth < chunk.num_draft_tokens:
                    request = step.admissions[chunk.slot].request
                    position = int(np.array(state.places)[chunk.slot, 0, 0])
                    tokens = np.array(state.tokens)[chunk.slot, : depth + 1].tolist()
                    seen.append((request.prompt_token_ids[:], position, tokens, row))
        return run(self, name, *inputs)

    monkeypatch.setattr(Drafter, "_draft", noting_chunks)
    monkeypatch.setattr(HeadStage, "run", noting_logits)
    return seen


def assert_drafts_as(reference, llm, drafts, max_tokens=14):
    """Across chunks, a prefix hit, and steps after accepted and rejected draft tokens."""
    outputs = llm.generate(PROMPTS, hot(max_tokens, logprobs=0))
    turn = [*outputs[2].prompt_token_ids, *outputs[2].outputs[0].token_ids, 9]
    outputs += llm.generate({"prompt_token_ids": turn}, hot(max_tokens, logprobs=0))
    assert outputs[-1].num_cached_tokens >= 28
    stats = llm._client.stats()
    assert 0 < stats.num_accepted_tokens < stats.num_draft_tokens <= len(drafts)
    texts = {
        (*o.prompt_token_ids,): [*o.prompt_token_ids, *o.outputs[0].token_ids] for o in outputs
    }
    for prompt, position, (last, *drafted), logits in drafts:
        text = texts[*prompt][: position + 1]
        assert text[-1] == last
        np.testing.assert_allclose(logits, draft_logits(reference, text, drafted), atol=TOLERANCE)
    return outputs


@pytest.mark.parametrize(
    ("layout", "options", "devices"),
    [
        pytest.param("authors", {}, 1, marks=[pytest.mark.gpu] * ON_GPU),
        pytest.param("specforge", {"fc_norm": True, "norm_output": True}, 1, marks=gpu_or_slow),
        pytest.param("speculators", {"norm_before_residual": True}, 3, marks=slow),
        pytest.param("modelopt", {"norm_before_fc": True}, 2, marks=slow),
    ],
)
def test_eagle3_logits_match_plain_torch(target, tmp_path, drafts, layout, options, devices):
    folder = write_eagle3(tmp_path, target, layout, **options)
    given = eagle3(folder, method=None)  # which its config shows
    with LLM(target, speculative_config=given, tensor_parallel_size=devices, **LIMITS) as llm:
        assert_drafts_as(Eagle3Reference(folder, reference_model(target)), llm, drafts)


@slow
@pytest.mark.parametrize(
    ("family", "window"),
    [("granite", None), ("gemma3_text", None), ("mistral", 7), ("qwen3_5", None)],
)
def test_eagle3_reads_the_hidden_states_that_transformers_has(
    tiny, tmp_path, drafts, family, window
):
    """Where every layer is local, the head sees only what their pages still hold."""
    model = tiny(family, num_hidden_layers=3)
    folder = write_eagle3(tmp_path, model)
    with LLM(model, speculative_config=eagle3(folder), **LIMITS) as llm:
        assert_drafts_as(Eagle3Reference(folder, reference_model(model), window), llm, drafts)
        [output] = llm.generate(PROMPTS[3], scored(20))
    assert_matches(output, reference_model(model))


MTP_FAMILIES = [
    ("qwen3_5", {}),
    ("qwen3_5_moe", {"tensor_parallel_size": 2, "enable_expert_parallel": True}),
    ("qwen3_next", {}),
    ("glm4_moe", {"tensor_parallel_size": 2}),
    ("deepseek_v3", {}),
    ("glm_moe_dsa", {}),
    ("nemotron_h", {}),
]


@slow
@pytest.mark.parametrize(("family", "options"), MTP_FAMILIES)
def test_mtp_logits_match_transformers_layers_and_answers_stay(
    tiny, tmp_path, drafts, family, options
):
    folder, reference = write_with_mtp(tmp_path / "model", tiny(family))
    with LLM(folder, speculative_config=MTP, **options, **LIMITS) as llm:
        outputs = assert_drafts_as(reference, llm, drafts)
    for output in outputs:  # after accepted and rejected draft tokens
        text = [*output.prompt_token_ids, *output.outputs[0].token_ids]
        rows = log_softmax(reference_logits(reference.target, text))[-15:-1]
        for token, entries, row in zip(text[-14:], output.outputs[0].logprobs, rows, strict=True):
            assert abs(entries[token].logprob - row[token]) < TOLERANCE


@slow
@pytest.mark.parametrize("rows", [256, 4], ids=["verified at once", "verified in blocks"])
def test_answers_and_logprobs_stay_the_same_while_steps_overlap(
    target, head, rows, monkeypatch, tmp_path
):
    monkeypatch.setattr("jaxllm.runtime.compile.programs.MAX_SCORED_ROWS", rows)
    monkeypatch.setenv("JAXLLM_CACHE_DIR", str(tmp_path))  # its key does not cover that constant
    settings = [
        hot(logprobs=2),
        hot(n=2, top_p=0.9, seed=2),
        hot(min_tokens=12, ignore_eos=False, stop_token_ids=list(range(6, 60))),
        hot(40, frequency_penalty=-1.5, repetition_penalty=1.3, logprobs=0),
        hot(structured_outputs={"regex": "[a-z]{9}"}, ignore_eos=False),
        scored(20),
    ]
    prompts = [random_prompt(length) for length in (3, 21, 9, 14, 5, 30)]
    with LLM(target, **LIMITS) as llm:
        expected = llm.generate(prompts, settings)
    plans, forward = [], DeviceExecutor._forward
    monkeypatch.setattr(
        DeviceExecutor, "_forward", lambda self, plan: plans.append(plan) or forward(self, plan)
    )
    with LLM(target, speculative_config=eagle3(head), **LIMITS) as llm:
        outputs = llm.generate(prompts, settings)
        assert llm._client.stats().num_accepted_tokens > 10
    assert answers(outputs) == answers(expected)
    assert_matches(outputs[-1], reference_model(target))
    for ours, theirs in zip(*(o[0].outputs[0].logprobs for o in (outputs, expected)), strict=True):
        assert ours.keys() == theirs.keys()
        assert all(abs(ours[key].logprob - theirs[key].logprob) < TOLERANCE for key in ours)
    drafting = [chunk for plan in plans for chunk in plan.chunks if chunk.num_draft_tokens]
    [penalized] = (
        a.slot for p in plans for a in p.admissions if a.request.sampler.frequency_penalty
    )
    assert sum(chunk.slot == penalized for chunk in drafting) > 10
    assert sum(chunk.slack > 0 for chunk in drafting) > len(drafting) / 2


@gpu_or_slow
@pytest.mark.parametrize("family", ["llama", "mistral", "qwen3_5", "deepseek_v3"])
def test_sampled_tokens_have_transformers_distribution(tiny, tmp_path, family, monkeypatch):
    """For a dense, a windowed, a recurrent and a latent model."""
    # A GPU would stop drafting with a head that is so rarely right.
    monkeypatch.setattr("jaxllm.engine.draft_length.DraftLength.choose", lambda *_: 3)
    model, prompt, count = tiny(family, num_hidden_layers=3), random_prompt(5), 30
    limits = LIMITS | {"max_num_batched_tokens": 32, "max_num_seqs": 8}
    with LLM(model, speculative_config=eagle3(write_eagle3(tmp_path, model)), **limits) as llm:
        outputs = llm.generate([prompt] * 80, [hot(count, seed=seed) for seed in range(80)])
        assert llm._client.stats().num_accepted_tokens > 240
    reference, tokens = reference_model(model), np.array(answers(outputs))[:, 0]
    texts = [[*outputs[0].prompt_token_ids, *answer] for answer in tokens.tolist()]
    logits = np.vstack([reference_logits(reference, text)[-count - 1 : -1] for text in texts])

    def p_value(temperature):
        """The mass of likelier tokens, with a random part of the drawn one's, is uniform."""
        chances = np.exp(log_softmax(logits / temperature))
        own = np.take_along_axis(chances, tokens.reshape(-1, 1), axis=1)
        part = own[:, 0] * np.random.default_rng(0).random(len(own))
        return kstest((chances * (chances > own)).sum(axis=1) + part, "uniform").pvalue

    assert p_value(2) > 1e-3 > p_value(1.5)


@slow
@pytest.mark.parametrize("family", ["llama", "qwen3_5"])
def test_a_heads_cache_survives_preemption_and_offload(tiny, tmp_path, drafts, family):
    model = tiny(family, num_hidden_layers=3)
    folder = write_eagle3(tmp_path, model)
    limits = LIMITS | {"max_model_len": 64, "num_gpu_blocks_override": 24}
    prompts = [random_prompt(length) for length in (30, 25, 20, 27, 31)]
    with LLM(model, **limits) as llm:
        expected = llm.generate(prompts, hot(24))
    with LLM(model, speculative_config=eagle3(folder), kv_offloading_size=0.01, **limits) as llm:
        llm.generate(prompts, hot(24))
        drafts.clear()
        outputs = llm.generate(prompts, hot(24))
        stats = llm._client.stats()
    assert stats.num_preemptions and stats.offload.loads.num_bytes and len(drafts) > 20
    assert answers(outputs) == answers(expected)
    texts = {
        (*o.prompt_token_ids,): [*o.prompt_token_ids, *o.outputs[0].token_ids] for o in outputs
    }
    reference = Eagle3Reference(folder, reference_model(model))
    for prompt, position, (_, *drafted), logits in drafts[::3]:
        wanted = draft_logits(reference, texts[*prompt][: position + 1], drafted)
        np.testing.assert_allclose(logits, wanted, atol=TOLERANCE)


@slow
def test_adapters_sleep_and_updates_work_beside_a_head(target, head, tmp_path):
    adapter = write_adapter(tmp_path, target)
    lora = [LoRARequest("a", 1, adapter), None]
    with LLM(target, speculative_config=eagle3(head), enable_lora=True, **LIMITS) as llm:
        outputs = llm.generate(PROMPTS[1:3], scored(12), lora_request=lora)
        before = answers(llm.generate(PROMPTS[:1], hot()))
        accepted = llm._client.stats().num_accepted_tokens
        llm.sleep(level=2)
        llm.wake_up()
        llm.update_weights(tensors_of(target))
        with compiling_nothing():
            assert answers(llm.generate(PROMPTS[:1], hot())) == before
        assert llm._client.stats().num_accepted_tokens > accepted
    assert_matches(outputs[0], reference_with_adapter(target, adapter))
    assert_matches(outputs[1], reference_model(target))


@slow
def test_batch_invariant_logprobs_keep_every_bit(target, head):
    def logprobs(**options):
        limits = LIMITS | {"dtype": "bfloat16", "quantization": "fp8", "kv_cache_dtype": "fp8"}
        with LLM(target, batch_invariant=True, **limits, **options) as llm:
            outputs = llm.generate(PROMPTS, hot(logprobs=0))
            assert bool(llm._client.stats().num_accepted_tokens) == bool(options)
        rows = (row for output in outputs for row in output.outputs[0].logprobs)
        return [(token, each.logprob) for row in rows for token, each in row.items()]

    assert logprobs(speculative_config=eagle3(head)) == logprobs()


@slow
def test_a_server_warms_every_program_up(target, head, monkeypatch):
    monkeypatch.setattr("jaxllm.runtime.start.wants_warm_up", lambda *_: True)
    limits = LIMITS | {"max_num_seqs": 2, "max_num_batched_tokens": 4, "load_format": "dummy"}
    with LLM(target, speculative_config=eagle3(head), **limits) as llm, compiling_nothing():
        llm.generate(PROMPTS, hot())
        assert llm._client.stats().num_accepted_tokens


@slow
def test_synthetic_acceptance_needs_its_variable_and_has_the_mean_length(target, head, monkeypatch):
    given = eagle3(head, rejection_sample_method="synthetic", synthetic_acceptance_length=2.8)
    with pytest.raises(ConfigError, match="gives wrong text"):
        LLM(target, speculative_config=given, **LIMITS)
    monkeypatch.setenv("JAXLLM_BENCHMARK_WITH_WRONG_TEXT", "1")
    with LLM(target, speculative_config=given, **LIMITS) as llm:
        llm.generate(PROMPTS, scored(90))
        stats = llm._client.stats()
    assert 1 + stats.num_accepted_tokens / stats.num_drafts == pytest.approx(2.8, abs=0.12)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hidden_size": 64}, "a width of 64, but this one has 259 and 72"),
        ({"num_hidden_layers": 2}, "a head of several layers"),
        ({"eagle_aux_hidden_state_layer_ids": [0, 1, 3]}, "layers, from 0 to 2"),
        ({"quantization_config": {"quant_method": "fp8"}}, "a quantized head"),
        ({"speculators_model_type": "dflash"}, "a speculator of the type 'dflash'"),
    ],
)
def test_a_head_that_does_not_suit_is_refused_by_its_config(
    target, head, tmp_path, changes, message
):
    config = json.loads((head / "config.json").read_text()) | changes
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ConfigError, match=message):
        config_of(target, speculative_config=eagle3(tmp_path))


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda tensors: tensors.pop("fc.weight"), "lacks 'fc.weight'"),
        (lambda tensors: tensors.pop("d2t"), "lacks 'd2t'"),
        (lambda tensors: tensors["d2t"].fill_(200), "a token of its own"),
        (lambda t: t.update({"fc.bias": t["norm.weight"] + 1}), "holds 'fc.bias'"),
    ],
)
def test_a_head_with_wrong_tensors_is_refused(target, tmp_path, edit, message):
    from safetensors.torch import load_file, save_file

    tensors = load_file(file := write_eagle3(tmp_path, target) / "model.safetensors")
    tensors = {name: each.clone() for name, each in tensors.items()}
    edit(tensors)
    save_file(tensors, file)
    with pytest.raises(ConfigError, match=message):
        LLM(target, speculative_config=eagle3(tmp_path), **LIMITS)


@pytest.mark.parametrize(
    ("family", "message"), [("llama", "has no multi-token"), ("glm4_moe", "holds no multi-token")]
)
def test_mtp_is_refused_where_there_is_no_such_layer(tiny, family, message):
    with pytest.raises(ConfigError, match=message):
        LLM(tiny(family), speculative_config=MTP, **LIMITS)


def cosine_with(reference, outputs, drafts):
    texts = {
        (*o.prompt_token_ids,): [*o.prompt_token_ids, *o.outputs[0].token_ids] for o in outputs
    }
    wanted = [
        draft_logits(reference, texts[*prompt][: position + 1], drafted)
        for prompt, position, (_, *drafted), _ in drafts
    ]
    return cosine(np.array([logits for *_, logits in drafts]), np.array(wanted))


@slow
def test_an_mtp_layer_that_is_stored_in_fp8_runs_so(tiny, tmp_path, drafts):
    """As in DeepSeek's and Qwen's own files: blocks of FP8, but for the projection that joins."""
    import torch

    def quantized(tensors):
        changed = {}
        for name, weight in tensors.items():
            if (
                name.startswith("model.layers.3.")
                and name.endswith("_proj.weight")
                and "eh_" not in name
            ):
                scale = weight.abs().max() / 448
                changed[name] = (weight / scale).to(torch.float8_e4m3fn)
                changed[f"{name}_scale_inv"] = scale.repeat(*(-(-n // 128) for n in weight.shape))
        return changed

    folder, reference = write_with_mtp(tmp_path / "model", tiny("glm4_moe", num_hidden_layers=3))
    alter_tensors(folder, quantized)
    stored = {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
    }
    alter_config(folder, lambda config: config.update(quantization_config=stored))
    with LLM(folder, speculative_config=MTP, **LIMITS) as llm:
        outputs = llm.generate(PROMPTS[1], hot(12))
    assert CLOSE < cosine_with(reference, outputs, drafts) < 1 - 1e-6


@slow
def test_a_head_reads_packed_copies_of_its_weights_and_of_the_models_head(tiny, tmp_path, drafts):
    folder, reference = write_with_mtp(tmp_path / "model", tiny("glm4_moe", num_hidden_layers=3))
    limits = LIMITS | {"dtype": "bfloat16", "packed_weights": "on"}
    with LLM(folder, speculative_config=MTP, **limits) as llm:
        llm.sleep()
        llm.wake_up()
        outputs = llm.generate(PROMPTS[1], hot(12))
    assert cosine_with(reference, outputs, drafts) > CLOSE
