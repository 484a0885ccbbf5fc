"""Every pair of features gives the reference's answers, with both of the pair in effect."""

import os
import subprocess
import sys

import jax
import numpy as np
import pytest
from PIL import Image

from jaxllm import LLM, LoRARequest, SamplingParams
from jaxllm.runtime import start
from tests.conftest import ON_GPU
from tests.matching import CLOSE, TOLERANCE, assert_matches, cosine, log_softmax, reference_logits
from tests.matrix.cases import CASES, DEVICES, QUICK
from tests.matrix.models import tiny_family, write_adapter, write_model
from tests.pictures import PLACEHOLDERS, Seeing, noise, resize_with_pillow, with_images

PAGE, CHUNK, WHOLE, NEW_TOKENS = 4, 19, 192, 12
LIMITS = {"block_size": PAGE, "max_model_len": 112, "max_num_seqs": 4}
STEM = "Past a chunk, and past every window: @, "  # the image, if any, is within a cached page
TEXTS = [f"{STEM}so", "A short one", f"{STEM}or why"]


def marks(case):
    if ON_GPU:
        return pytest.mark.gpu if case.devices == 1 else pytest.mark.skip(reason="needs devices")
    return () if case.name in QUICK else pytest.mark.slow


@pytest.fixture
def executors(monkeypatch, only_used_programs):
    """Those that the test starts. On the CPU each step takes the largest program, to save time."""
    made, create = [], start.create_executor

    def recorded(*args, **kwargs):
        made.append(create(*args, **kwargs))
        return made[-1]

    monkeypatch.setattr(start, "create_executor", recorded)
    if not ON_GPU:
        for kind in ("token", "row"):
            monkeypatch.setattr(
                f"jaxllm.runtime.compile.buckets.{kind}_buckets", lambda limit, _: [limit]
            )
    return made


def options_for(case):
    options = LIMITS | {
        "dtype": "float32",
        "num_gpu_blocks_override": 128,
        "tensor_parallel_size": case.tp,
        "enable_expert_parallel": case.ep,
        "pipeline_parallel_size": case.pp,
        "kv_cache_dtype": "fp8" if case.kv == "fp8" else "auto",
        "enable_prefix_caching": case.prefix_cache,
        "max_num_batched_tokens": CHUNK if case.chunking else WHOLE,
    }
    if case.adapters != "none":
        options |= {"enable_lora": True, "fully_sharded_loras": case.adapters == "sharded"}
    return options


def assert_deployed(case, executor):
    stages = [stage.programs for stage in executor.stages]
    assert [len(stage.mesh.devices.flat) for stage in stages] == [case.tp] * case.pp
    assert len({device for stage in stages for device in stage.mesh.devices.flat}) == case.devices
    for stage in stages:
        layout = stage.layout
        assert (layout.gpu is not None) == ON_GPU
        assert layout.expert_parallel == case.ep
        is_sharded = bool(layout.lora and layout.lora.fully_sharded)
        assert is_sharded == (case.adapters == "sharded" and case.tp > 1)
        assert any(each.dtype.itemsize == 1 for each in stage.weights) == ("fp8" in case.weights)
        assert all((each.dtype.itemsize == 1) == (case.kv == "fp8") for each in stage.state.caches)


class Pictures:
    """The one that is sent, and its negative, which must give other logits."""

    def __init__(self, case, folder):
        from transformers import AutoProcessor

        self.placeholder = PLACEHOLDERS[tiny_family(case)]
        self.processor = AutoProcessor.from_pretrained(folder)
        self.processor.image_processor.resize = resize_with_pillow
        self.sent = Image.blend(noise(44, 20), Image.new("RGB", (44, 20), "orange"), 0.6)
        self.other = self.sent.point(lambda value: 255 - value)

    def prompt(self, text):
        return with_images(text.replace("@", self.placeholder), [self.sent])

    def seen_by(self, model, text, picture):
        text = text.replace("@", self.placeholder)
        return Seeing(model, self.processor(text=text, images=[picture], return_tensors="pt"))


def agreement(case, output, model):
    """Whether the logprobs of the whole vocabulary meet the case's bar, and the figure."""
    (answer,) = output.outputs
    ids = [*output.prompt_token_ids, *answer.token_ids[:-1]]
    theirs = log_softmax(reference_logits(model, ids))[-NEW_TOKENS:]
    ours = np.array([[row[token].logprob for token in sorted(row)] for row in answer.logprobs])
    if case.is_exact:
        return (error := np.abs(ours - theirs).max()) < TOLERANCE, error
    return (similarity := cosine(ours, theirs)) >= CLOSE, similarity


def run_with_more_devices(request, devices):
    command = [sys.executable, "-m", "pytest", "-q", "--all", request.node.nodeid]
    environment = os.environ | {"JAXLLM_TEST_DEVICES": str(devices)}
    environment.pop("PYTEST_XDIST_WORKER", None)
    root = request.config.rootpath
    run = subprocess.run(command, env=environment, cwd=root, capture_output=True, text=True)
    assert run.returncode == 0 and "1 passed" in run.stdout, run.stdout + run.stderr


@pytest.mark.parametrize("case", [pytest.param(c, id=c.name, marks=marks(c)) for c in CASES])
def test_against_the_reference(case, tiny, tmp_path, executors, unlimited_logprobs, request):
    if case.devices > jax.device_count() == DEVICES:
        run_with_more_devices(request, case.devices)
        return
    folder, options, base = write_model(case, tiny, tmp_path / "model")
    references = {None: base}
    if case.adapters != "none":
        adapter = LoRARequest("adapter", 1, str(tmp_path / "adapter"))
        references = {adapter: write_adapter(case, base, adapter.lora_path), None: base}
    pictures = Pictures(case, folder) if case.images else None
    unlimited_logprobs(vocabulary := base.config.get_text_config().vocab_size)
    params = SamplingParams(
        temperature=0, max_tokens=NEW_TOKENS, ignore_eos=True, logprobs=vocabulary
    )

    def ask(llm, texts):
        """Each text with and without the adapter, in one batch."""
        asked = [(text, adapter) for text in texts for adapter in references]
        prompts = [pictures.prompt(text) if pictures and "@" in text else text for text, _ in asked]
        outputs = llm.generate(prompts, params, lora_request=[adapter for _, adapter in asked])
        return [(*each, output) for each, output in zip(asked, outputs, strict=True)]

    with LLM(folder, **options, **options_for(case)) as llm:
        assert_deployed(case, *executors)
        cold, warm = ask(llm, TEXTS[:2]), ask(llm, TEXTS[2:])
        largest_step = 2 ** max(llm._client.stats().steps_by_size)

    first = cold[0][-1].prompt_token_ids
    assert len(first) > 32 and (largest_step <= 32) == case.chunking
    assert [output.num_cached_tokens for *_, output in cold] == [0] * len(cold)
    stem = (len(first) - len("so")) // PAGE * PAGE
    assert {output.num_cached_tokens for *_, output in warm} == {stem * case.prefix_cache}

    for text, adapter, output in cold + warm:
        right = references[adapter]
        wrong = {f"adapter {other}": references[other] for other in references.keys() - {adapter}}
        if pictures and "@" in text:
            wrong = {k: pictures.seen_by(model, text, pictures.sent) for k, model in wrong.items()}
            wrong["the image"] = pictures.seen_by(right, text, pictures.other)
            right = pictures.seen_by(right, text, pictures.sent)
            assert output.prompt_token_ids == right.inputs["input_ids"][0].tolist()
        agrees, figure = agreement(case, output, right)
        assert agrees, f"{text!r} with {adapter}: {figure}"
        if case.is_exact:
            assert_matches(output, right)
        for feature, model in wrong.items():
            assert not agreement(case, output, model)[0], f"{feature} hardly moves {text!r}"
