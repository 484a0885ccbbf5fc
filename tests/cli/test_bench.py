"""`jaxllm bench`, with a model that recites the alphabet. Counts are checked, and never times."""

import json
import math
from functools import partial

import numpy as np
import pytest

from jaxllm.cli import build_parser
from jaxllm.cli.bench import datasets, report
from jaxllm.cli.bench.load import arrivals
from jaxllm.launch import Client
from tests.server.calls import metric
from tests.server.http.support import Scorer, served
from tests.server.reciter import write_model


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("reciter"))


@pytest.fixture
def server(folder, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "key")
    with served(folder, {"max_model_len": 512}, api_key=["key"]) as server:
        yield server


@pytest.mark.parametrize("backend", ["vllm", "openai-chat"])
def test_serve_counts_what_the_server_counts(jaxllm, server, tmp_path, backend):
    flags = f"""--base-url {server.url} --backend {backend} --num-prompts 6 --max-concurrency 2
        --random-input-len 40 --random-prefix-len 32 --random-output-len 5 --request-rate 200
        --temperature 0 --percentile-metrics ttft,e2el --metric-percentiles 50,99.9
        --goodput ttft:1e9 --save-result --save-detailed --result-dir {tmp_path} --metadata tp=1"""
    done = jaxllm("bench", "serve", *flags.split())
    assert done.status == 0, done.err
    [results] = (json.loads(path.read_text()) for path in tmp_path.iterdir())
    assert (results["completed"], results["failed"], results["tp"]) == (6, 0, "1")
    assert results["total_input_tokens"] == metric(server, "vllm:prompt_tokens_total")
    assert results["total_output_tokens"] == metric(server, "vllm:generation_tokens_total") == 30
    assert results["generated_texts"] == ["abcde"] * 6
    assert results["request_goodput"] == results["request_throughput"]
    assert metric(server, "vllm:prefix_cache_hits_total") >= 4 * 32
    assert backend != "vllm" or results["input_lens"] == [72] * 6
    assert "P99.9 E2EL (ms):" in done.out and "TPOT" not in done.out


def test_serve_reports_requests_that_fail(jaxllm, server, monkeypatch):
    done = jaxllm("bench", "serve", "--base-url", server.url, "--num-prompts", 2)
    assert done.status == 1 and "maximum context length" in done.errors[0]
    assert done.out.splitlines()[1].split()[-1] == "2"
    monkeypatch.delenv("OPENAI_API_KEY")
    assert "401" in jaxllm("bench", "serve", "--base-url", server.url).errors[0]


def test_latencies_are_defined_as_vllm_defines_them():
    timings = [
        report.Timing([1.0, 1.5, 3.0], input_len=10, output_len=5),
        report.Timing([3.0], input_len=20, output_len=1),
        report.Timing(error="refused"),
    ]
    results = report.summary(timings, 2.0, report.LATENCIES, [100], {"ttft": 2000})
    expected = {"mean_ttft_ms": 2000, "mean_tpot_ms": 500, "p100_itl_ms": 1500, "failed": 1}
    expected |= {"mean_e2el_ms": 3000, "request_goodput": 0.5, "total_token_throughput": 18}
    assert expected.items() <= results.items()


@pytest.mark.parametrize("burstiness", [0.25, 1, math.inf])
def test_arrivals_have_the_rate_and_the_burstiness(burstiness):
    gaps = np.diff(arrivals(20_000, 50, burstiness, seed=0), prepend=0)
    assert gaps.mean() == pytest.approx(1 / 50)
    assert gaps.std() / gaps.mean() == pytest.approx(burstiness**-0.5, rel=0.05, abs=1e-6)


def test_datasets_have_their_lengths_in_a_real_tokenizer(smol, tmp_path):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(smol)

    def drawn(flags):
        args = build_parser().parse_args(["bench", "serve", "--num-prompts=20", *flags.split()])
        return datasets.samples(args, tokenizer, seed=0)

    assert {len(tokenizer.encode(each.prompt)) for each in drawn("--input-len 300")} == {300}
    lengths = {each.output_len for each in drawn("--output-len 10 --random-range-ratio 0.2")}
    assert lengths == {8, 9, 10, 11, 12}
    shared = drawn("--dataset-name prefix_repetition --prefix-repetition-num-prefixes 4")
    assert (len({each.prompt[:500] for each in shared}), len(set(shared))) == (4, 20)

    chats = [
        ["Tell me a long story.", "Once upon a time."],
        ["Hi", "Too short a prompt."],
        ["Alone"],
    ]
    path = tmp_path / "data"
    path.write_text(json.dumps([{"conversations": [{"value": t} for t in each]} for each in chats]))
    assert drawn(f"--dataset-path {path}") == [("Tell me a long story.", 5)] * 20
    path.write_text('{"prompt": "Why?"}\n')
    [(prompt, output_len)] = set(drawn(f"--dataset-name custom --dataset-path {path}"))
    assert prompt.endswith("Why?<|im_end|>\n<|im_start|>assistant\n") and output_len == 256


@pytest.fixture
def offline(jaxllm, folder, tmp_path, monkeypatch):
    model = Scorer()
    in_thread = partial(Client.in_thread, create_executor=lambda *_, **__: model)
    monkeypatch.setattr(Client, "in_thread", in_thread)

    def run(name, flags):
        path = tmp_path / "results.json"
        engine = ["--model", folder, "--load-format=dummy", "--swap-space=4", "--output-json", path]
        done = jaxllm("bench", name, *engine, *flags.split())
        return done, json.loads(path.read_text()) if path.exists() else None, model.requests

    return run


def test_latency_runs_the_batch_as_often_as_asked(offline):
    flags = "--input-len 20 --output-len 3 --batch-size 2 --num-iters-warmup 1 --num-iters 4"
    done, results, requests = offline("latency", flags)
    assert [(len(each.prompt_token_ids), each.max_tokens) for each in requests] == [(20, 3)] * 10
    assert len(results["latencies"]) == 4 and "Avg latency:" in done.out


def test_throughput_counts_every_token(offline):
    done, results, _ = offline("throughput", "--input-len 20 --output-len 3 --num-prompts 5 --n 2")
    assert (results["num_requests"], results["total_num_tokens"]) == (5, 5 * (20 + 2 * 3))
    assert "Total num output tokens:  30" in done.out


def test_answers_that_the_context_cuts_short_are_not_reported(offline):
    done, results, _ = offline("latency", "--input-len 20 --max-model-len 32")
    assert results is None and "--max-model-len" in done.errors[0]
