"""Constrained answers of a tiny model, against transformers and the `regex` package."""

import time

import numpy as np
import pytest
import regex

from jaxllm import LLM, LoRARequest, SamplingParams
from jaxllm.config.options import EngineOptions
from jaxllm.engine.grammar_matcher import GrammarMatcher
from jaxllm.launch import Client
from jaxllm.runtime.stage import Stage
from jaxllm.sampling_params import StructuredOutputsParams
from tests.conftest import ON_GPU
from tests.matching import log_softmax, random_prompt, reference_logits
from tests.tiny_adapters import LINEARS, reference_with_adapter, write_adapter
from tests.tiny_models import EOS, byte_token, reference_model

PATTERN = r"[a-m]{5,9}-[0-9]{2,4}"
FORM = StructuredOutputsParams(regex=PATTERN)
PADDED = {"vocab_size": 269}  # more than the tokenizer has, and no multiple of 8 or of the devices
BIAS = {byte_token(ord("z")): 100, byte_token(ord("c")): 1.5, EOS: 100, 265: 100}


def allowed(text):
    letters = (
        byte for byte in range(128) if regex.fullmatch(PATTERN, text + chr(byte), partial=True)
    )
    return [*map(byte_token, letters), *[EOS] * bool(regex.fullmatch(PATTERN, text))]


def assert_greedy_within_the_pattern(output, model, settings):
    answer, prompt = output.outputs[0], output.prompt_token_ids
    assert answer.finish_reason == "stop" and regex.fullmatch(PATTERN, answer.text)
    rows = reference_logits(model, prompt + answer.token_ids)[len(prompt) - 1 :]
    for count, (token_id, logits) in enumerate(zip(answer.token_ids, rows, strict=False)):
        if answer.logprobs:  # the model's own, whatever the mask
            own = log_softmax(logits)[token_id]
            assert answer.logprobs[count][token_id].logprob == pytest.approx(own, abs=1e-4)
        logits = np.array(logits)
        for each, bias in settings.get("logit_bias", {}).items():
            logits[each] += bias
        np.subtract.at(logits, answer.token_ids[:count], settings.get("frequency_penalty", 0))
        ids = allowed(answer.text[:count])
        if count < settings.get("min_tokens", 0):
            ids = [each for each in ids if each != EOS] or ids
        assert token_id == ids[np.argmax(logits[ids])]


@pytest.mark.parametrize(
    ("devices", "lora"), [(2, False), pytest.param(3, True, marks=pytest.mark.slow)]
)
def test_masks_on_time_or_late_give_the_references_tokens(
    tiny, tmp_path, monkeypatch, devices, lora
):
    folder, adapters = tiny(**PADDED), [None]
    models = [reference_model(folder)]
    if lora:
        path = write_adapter(tmp_path, folder, target_modules=[*LINEARS, "lm_head"])
        adapters.append(LoRARequest("a", 1, path))
        models.append(reference_with_adapter(folder, path))
    kinds = [
        {},
        {"logprobs": 1, "prompt_logprobs": 0},
        {"logit_bias": BIAS, "frequency_penalty": 2},
        {"logit_bias": BIAS, "min_tokens": 20},
    ]
    params = [
        *(
            SamplingParams(temperature=0, max_tokens=20, structured_outputs=FORM, **k)
            for k in kinds
        ),
        SamplingParams(n=3, seed=1, top_k=5, max_tokens=20, structured_outputs=FORM),
        SamplingParams(temperature=0, max_tokens=20, ignore_eos=True, logprobs=0),
    ]
    prompts = [random_prompt(6, seed % 3) for seed in range(len(params))]
    compute = GrammarMatcher._compute
    limits = {"max_num_seqs": 4, "max_num_batched_tokens": 4, "num_gpu_blocks_override": 12}
    with LLM(
        folder,
        max_model_len=48,
        block_size=4,
        dtype="float32",
        tensor_parallel_size=1 if ON_GPU else devices,
        enable_lora=lora,
        **limits,
    ) as llm:
        for adapter, model in zip(adapters, models, strict=True):
            [alone] = llm.generate(prompts[-1], params[-1], lora_request=adapter)
            samples = []
            for delay in (0, 0.02):
                monkeypatch.setattr(
                    GrammarMatcher,
                    "_compute",
                    lambda *args, delay=delay: time.sleep(delay) or compute(*args),
                )
                *greedy, sampled, free = llm.generate(prompts, params, lora_request=adapter)
                for output, settings in zip(greedy, kinds, strict=True):
                    assert_greedy_within_the_pattern(output, model, settings)
                assert free.outputs[0].token_ids == alone.outputs[0].token_ids
                samples.append([answer.text for answer in sampled.outputs])
            assert samples[0] == samples[1] and len(set(samples[0])) == 3
            assert all(regex.fullmatch(PATTERN, text) for text in samples[0])
        assert llm._client.stats().num_preemptions


def test_a_mask_is_sent_only_if_the_devices_lack_it(tiny, monkeypatch):
    run, names = Stage.run, []
    monkeypatch.setattr(Stage, "run", lambda *given: names.append(given[1]) or run(*given))
    monkeypatch.setattr("jaxllm.engine.grammar_matcher.GRACE_SECONDS", 30)
    form = StructuredOutputsParams(regex="[a-m]{40}")
    params = SamplingParams(max_tokens=30, structured_outputs=form)
    with LLM(tiny(), max_num_seqs=1) as llm:
        for _ in range(2):
            names.clear()
            [output] = llm.generate(random_prompt(4), params, use_tqdm=False)
            assert regex.fullmatch("[a-m]{30}", output.outputs[0].text)
            assert 0 < names.count("set_masks_1") < 10
            llm.sleep()
            llm.wake_up()


@pytest.mark.slow
def test_an_engine_in_a_child_process_gets_the_vocabulary(tiny):
    options = EngineOptions(model=tiny(), max_model_len=48)
    with Client.in_child_process(options, warm_up=False) as client:
        params = SamplingParams(structured_outputs=FORM, ignore_eos=True)
        generation = client.frontend.start(client.frontend.prompt("a"), params)
        list(client.stream([generation]))
    [answer] = generation.result().outputs
    assert regex.fullmatch(PATTERN, answer.text)
    assert (answer.finish_reason, answer.stop_reason) == ("stop", None)
