"""A real model on a real GPU, through our kernels. These tests need the whole device."""

import json
import os
import subprocess

import numpy as np
import pytest

from jaxllm import LLM, SamplingParams
from jaxllm.runtime.devices import cuda
from jaxllm.v1 import inference_pb2 as pb
from tests.matching import log_softmax, random_prompt, reference_logits, scored
from tests.server.harness import JAXLLM, request, serving
from tests.tiny_models import reference_model

pytestmark = pytest.mark.gpu

QUESTIONS = [
    "Why is the sky blue?",
    "Write a short story about a lighthouse keeper.",
    "Explain how a hash table works.",
    "What is the capital of France?",
]
SMALL = {"max_num_seqs": 4, "max_num_batched_tokens": 64, "gpu_memory_utilization": 0.05}
GIB = 2**30


def test_bfloat16_is_as_close_to_float32_as_transformers_own(smol):
    conversations = [[{"role": "user", "content": question}] for question in QUESTIONS]
    with LLM(smol, **SMALL) as llm:
        # Alone and together, since those are different kernels.
        outputs = llm.chat(conversations, scored(128, prompt_logprobs=0))
        outputs += llm.chat(conversations[0], scored(256, prompt_logprobs=0))
    models = [reference_model(smol, dtype).cuda() for dtype in ("float32", "bfloat16")]
    errors = []
    for output in outputs:
        ids = [*output.prompt_token_ids, *output.outputs[0].token_ids]
        exact, theirs = (log_softmax(reference_logits(model, ids)) for model in models)
        for position, entries in enumerate(output.prompt_logprobs[1:] + output.outputs[0].logprobs):
            for token, entry in entries.items():
                errors.append(
                    np.array([entry.logprob, theirs[position, token]]) - exact[position, token]
                )
    mean, worst = np.abs(errors).mean(axis=0), np.abs(errors).max(axis=0)
    print(f"{len(errors)} logprobs, ours then transformers': mean {mean}, largest {worst}")
    assert mean[0] <= 1.5 * mean[1]
    assert worst[0] <= 1.5 * worst[1]


def test_the_cli_streams(smol):
    command = [*JAXLLM, "generate", "--model", smol, "--temperature=0", "--max-tokens=200"]
    command += ["--gpu-memory-utilization=0.1", "--ignore-eos", QUESTIONS[3]]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        pieces = list(iter(lambda: os.read(process.stdout.fileno(), 4096), b""))
        log = process.stderr.read().decode()
    print(log, json.dumps(b"".join(pieces).decode()))
    assert process.returncode == 0
    assert "Triton" in log and "bfloat16" in log
    assert len(pieces) > 10 and b"Paris" in b"".join(pieces)


def test_grpc_streams(smol, tmp_path):
    with serving(tmp_path, smol, "--gpu-memory-utilization=0.05") as server:
        chat = pb.Chat(messages=[{"role": "user", "content": QUESTIONS[3]}])
        call = request(chat, temperature=0, max_tokens=32, ignore_eos=True)
        chunks = list(server.ready().stub.GenerateStream(call))
        whole = server.stub.Generate(call)
    text = "".join(chunk.delta.text for chunk in chunks)
    print(server.log, json.dumps(text))
    assert "Triton" in server.log
    assert len(chunks) > 10 and "Paris" in text
    assert text == whole.choices[0].text


def test_a_nearly_full_gpu_survives_a_full_batch_and_is_freed_on_close(smol):
    prompts = [random_prompt(8000, seed) for seed in range(2)]
    prompts += [random_prompt(8, seed) for seed in range(1022)]
    params = SamplingParams(
        max_tokens=8,
        ignore_eos=True,
        logprobs=20,
        prompt_logprobs=20,
        presence_penalty=1,
        top_p=0.9,
    )
    for round in range(2):
        with LLM(smol, gpu_memory_utilization=0.95) as llm:
            outputs = llm.generate(prompts, params, use_tqdm=False)
            free, total = cuda.free_and_total_bytes(0)
        closed, _ = cuda.free_and_total_bytes(0)
        print(
            f"round {round}: {1 - free / total:.3f} in use, then {(total - closed) / GIB:.2f} GiB"
        )
        assert [len(out.prompt_logprobs) for out in outputs] == [8000] * 2 + [8] * 1022
        assert {len(out.outputs[0].token_ids) for out in outputs} == {8}
        assert 0.9 < 1 - free / total < 0.96
        assert total - closed < 3 * GIB
