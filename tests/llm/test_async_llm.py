"""`AsyncLLM` gives the answers of `LLM`, and a trainer can pause it with requests in flight."""

import asyncio
import itertools
from dataclasses import asdict, replace

import pytest
import torch

from jaxllm import AsyncEngineArgs, AsyncLLM, ConfigError, EngineArgs, RequestError, SamplingParams
from jaxllm.engine.messages import Pause
from jaxllm.engine.scheduler import Scheduler
from jaxllm.launch.replicas import ReplicasDifferError
from jaxllm.runtime.device_memory import DeviceMemory
from jaxllm.sampling_params import RequestOutputKind
from tests.llm.training import tensors_of, trained
from tests.matching import random_prompt, reference_logits
from tests.tiny_models import reference_model

PROMPT = random_prompt(12)
LONG = SamplingParams(max_tokens=50, ignore_eos=True, seed=1, logprobs=0)


@pytest.fixture(scope="module")
def engine(tiny):
    engine = AsyncLLM.from_engine_args(AsyncEngineArgs(model=tiny(), max_model_len=64))
    yield engine
    engine.shutdown()


async def collect(stream):
    return [output async for output in stream]


async def answer_of(stream):
    return (await collect(stream))[-1].outputs[0]


def whole(engine, params=LONG):
    return engine._llm.generate(PROMPT, params, use_tqdm=False)[0]


async def frozen(engine, monkeypatch, params=LONG):
    """Start a request, and have the engine pause itself after a few tokens."""
    stream = engine.generate(PROMPT, params, "a")
    await engine.pause_generation(mode="keep")
    first = asyncio.ensure_future(anext(stream))
    while not engine._client.stats().num_waiting:
        await asyncio.sleep(0.001)
    update, steps = Scheduler.update_from_output, itertools.count()

    def update_and_pause(scheduler, result):
        if next(steps) == 5:
            engine._client._calls.send(Pause(0, wait=False, clear_cache=False))
        return update(scheduler, result)

    monkeypatch.setattr(Scheduler, "update_from_output", update_and_pause)
    await engine.resume_generation()
    while len((await first).outputs[0].token_ids) < 6:
        first = asyncio.ensure_future(anext(stream))
    return stream


@pytest.mark.parametrize("kind", RequestOutputKind)
def test_each_kind_of_output_adds_up_to_the_answers_of_llm(engine, kind):
    params = replace(LONG, n=2, max_tokens=6, prompt_logprobs=0, output_kind=kind)
    outputs = asyncio.run(collect(engine.generate(PROMPT, params, "mine")))
    assert [each.finished for each in outputs] == [False] * (len(outputs) - 1) + [True]
    assert outputs[0].request_id == "mine"
    assert len(outputs) == 1 or kind is not RequestOutputKind.FINAL_ONLY
    counted = outputs if kind is RequestOutputKind.DELTA else outputs[-1:]
    assert [len(each.prompt_logprobs) for each in counted if each.prompt_logprobs] == [12]
    for expected in whole(engine, params).outputs:
        parts = [one for each in counted for one in each.outputs if one.index == expected.index]
        assert [token for part in parts for token in part.token_ids] == expected.token_ids
        assert "".join(part.text for part in parts) == expected.text
        assert sum(len(part.logprobs) for part in parts) == 6
        assert parts[-1].cumulative_logprob == pytest.approx(expected.cumulative_logprob, abs=1e-4)


def test_a_kept_request_goes_on_with_the_new_weights(engine, tiny, monkeypatch):
    old, new = reference_model(tiny()), reference_model(tiny(edit=trained))

    async def main():
        stream = await frozen(engine, monkeypatch)
        await engine.sleep(level=2, mode="keep")
        await engine.wake_up()
        with pytest.raises(RequestError, match="stays paused"):
            await engine.resume_generation()
        assert await engine.is_paused()
        await engine.update_weights(new.state_dict())
        assert not await engine.is_paused() and not await engine.is_sleeping()
        answer = await answer_of(stream)
        await engine.update_weights(tensors_of(tiny()))
        return answer

    answer = asyncio.run(main())
    tokens = PROMPT["prompt_token_ids"] + answer.token_ids
    before, after = (
        torch.as_tensor(reference_logits(model, tokens)).log_softmax(-1)[range(11, 61), tokens[12:]]
        for model in (old, new)
    )
    found = [each[token].logprob for each, token in zip(answer.logprobs, tokens[12:], strict=True)]
    assert found == pytest.approx(before[:6].tolist() + after[6:].tolist(), abs=1e-3)
    assert found != pytest.approx(before.tolist(), abs=1e-3)


@pytest.mark.parametrize("was_paused", [False, True])
def test_a_refused_sleep_leaves_the_engine_as_it_was(engine, monkeypatch, was_paused):
    monkeypatch.setattr(DeviceMemory, "bytes_to_offload", 2**60)

    async def main():
        if was_paused:
            await engine.pause_generation()
        with pytest.raises(RequestError, match="host memory"):
            await engine.sleep()
        state = await engine.is_paused(), await engine.is_sleeping()
        await engine.resume_generation()
        return state

    assert asyncio.run(main()) == (was_paused, False)


def test_a_sleep_that_reached_only_some_replicas_needs_a_wake_up(engine, monkeypatch):
    def refuse(**_):
        raise ReplicasDifferError("Replica 1 has no room.")

    monkeypatch.setattr(engine._client, "sleep", refuse)

    async def main():
        with pytest.raises(RequestError, match="no room"):
            await engine.sleep()
        assert await engine.is_paused() and await engine.is_sleeping()
        await engine.wake_up()
        assert not await engine.is_paused() and not await engine.is_sleeping()

    asyncio.run(main())


def test_a_pause_that_aborts_returns_the_tokens_so_far(engine, monkeypatch):
    expected = whole(engine).outputs[0].token_ids

    async def main():
        stream = await frozen(engine, monkeypatch)
        with pytest.raises(RequestError, match="already in use"):
            await collect(engine.generate(PROMPT, LONG, "a"))
        await engine.pause_generation()
        assert engine._client.stats().num_waiting == 0  # though nobody reads the stream
        aborted = await answer_of(stream)
        await engine.resume_generation()
        return aborted

    aborted = asyncio.run(main())
    assert (aborted.finish_reason, aborted.token_ids) == ("abort", expected[:6])


def test_a_pause_that_waits_lets_requests_finish_and_holds_new_ones(engine, monkeypatch):
    expected = whole(engine).outputs[0].token_ids

    async def main():
        stream = await frozen(engine, monkeypatch)
        await engine.resume_generation()
        await engine.pause_generation(mode="wait")
        assert (await answer_of(stream)).token_ids == expected
        later = asyncio.ensure_future(collect(engine.generate(PROMPT, LONG, "a")))
        while not engine._client.stats().num_waiting:
            await asyncio.sleep(0.001)
        assert not engine._client.stats().num_running
        await engine.resume_generation()
        return (await later)[-1]

    later = asyncio.run(main())
    assert (later.outputs[0].token_ids, later.num_cached_tokens) == (expected, 0)


def test_closing_a_stream_drops_its_request(engine, monkeypatch):
    async def main():
        await (await frozen(engine, monkeypatch)).aclose()
        assert engine._client.stats().num_waiting == 0
        with pytest.raises(RequestError, match="mode must be"):
            await engine.pause_generation(mode="stop")
        await engine.resume_generation()

    asyncio.run(main())


def test_engine_args_are_a_dataclass_that_is_checked_at_the_start():
    args = EngineArgs("a/b", max_model_len=64, swap_space=4)
    args.max_num_seqs = 2
    assert asdict(replace(args, seed=3)).items() >= {"max_num_seqs": 2, "seed": 3}.items()
    args.max_num_seq = 2
    with pytest.raises(ConfigError, match="Did you mean 'max_num_seqs'"):
        AsyncLLM.from_engine_args(args)
