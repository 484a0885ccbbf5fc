import pytest

from jaxllm import GenerationError, Logprob, SamplingParams
from jaxllm.frontend import Prompt
from jaxllm.types.requests import EngineOutput, TokenLogprobs
from tests.frontend.support import feed
from tests.tiny_models import EOS, TURN, byte_token

A, B, C = map(byte_token, b"abc")


@pytest.fixture
def start(tiny_frontend):
    return lambda **settings: tiny_frontend.start(Prompt([A, B]), SamplingParams(**settings))


def summary(generation):
    [answer] = generation.result().outputs
    return answer.text, answer.token_ids, answer.finish_reason, answer.stop_reason


@pytest.mark.parametrize(
    ("settings", "last", "text", "stop_reason"),
    [
        ({}, EOS, "a", None),
        ({"skip_special_tokens": False}, EOS, "a", None),
        ({"skip_special_tokens": False, "include_stop_str_in_output": True}, EOS, "a</s>", None),
        ({"stop_token_ids": [B]}, B, "a", B),
        ({"stop_token_ids": [B], "include_stop_str_in_output": True}, B, "ab", B),
        ({"stop_token_ids": [EOS], "ignore_eos": True}, EOS, "a", EOS),
        ({"stop": "ac"}, EOS, "a", None),
        ({"detokenize": False}, EOS, "", None),
    ],
)
def test_a_stop_token_is_in_the_ids_but_not_in_the_text(start, settings, last, text, stop_reason):
    generation = start(**settings)
    feed(generation, [A, last], "stop")
    assert summary(generation) == (text, [A, last], "stop", stop_reason)


def test_outputs_after_a_stop_string_are_dropped(start):
    generation = start(stop="bc")
    deltas = feed(generation, [A, B, C, A, A])
    assert [(delta.text, delta.finish_reason) for delta in deltas] == [
        ("a", None),
        ("", None),
        ("", "stop"),
    ]
    assert summary(generation) == ("a", [A, B, C], "stop", "bc")
    assert (generation.finished, generation.num_output_tokens) == (True, 3)
    assert generation.update(EngineOutput(generation.requests[0].id, [], "error")) is None


def test_a_stop_string_in_the_last_token_wins_over_the_length(start):
    generation = start(stop="b")
    feed(generation, [A, B], "length")
    assert summary(generation) == ("a", [A, B], "stop", "b")


def test_a_stop_string_waits_for_min_tokens(start):
    generation = start(stop="b", min_tokens=2)
    feed(generation, [A, B, C, B, A])
    assert summary(generation) == ("abc", [A, B, C, B], "stop", "b")


def test_a_stop_string_inside_a_step_cuts_its_tokens_and_logprobs(start):
    generation = start(stop="b", logprobs=0)
    rows = [TokenLogprobs(token, -0.5, 1, [], []).packed() for token in (A, B, C)]
    delta = generation.update(EngineOutput(generation.requests[0].id, [A, B, C], logprobs=rows))
    assert (delta.text, delta.token_ids, len(delta.logprobs)) == ("a", [A, B], 2)
    assert generation.result().outputs[0].cumulative_logprob == -1.0


def test_logprobs_have_the_shape_of_vllms(start):
    generation = start(logprobs=2, prompt_logprobs=0)
    request_id = generation.requests[0].id
    first = generation.update(
        EngineOutput(
            request_id,
            [C],
            logprobs=[TokenLogprobs(C, -4.0, 7, [TURN, A], [-1.0, -2.0]).packed()],
            prompt_logprobs=[TokenLogprobs(B, -3.0, 5, [], []).packed()],
        )
    )
    second = generation.update(
        EngineOutput(
            request_id, [A], "length", [TokenLogprobs(A, -2.5, 2, [B, A], [-1.5, -2.5]).packed()]
        )
    )
    result = generation.result()
    assert [list(row.items()) for row in result.outputs[0].logprobs] == [
        [
            (C, Logprob(-4.0, 7, "c")),
            (TURN, Logprob(-1.0, 1, "<|turn|>")),
            (A, Logprob(-2.0, 2, "a")),
        ],
        [(A, Logprob(-2.5, 2, "a")), (B, Logprob(-1.5, 1, "b"))],
    ]
    assert first.logprobs + second.logprobs == result.outputs[0].logprobs
    assert result.outputs[0].cumulative_logprob == -6.5
    assert result.prompt_logprobs == first.prompt_logprobs == [None, {B: Logprob(-3.0, 5, "b")}]
    assert second.prompt_logprobs is None


def test_samples_end_apart_and_only_the_first_reports_cached_tokens(start):
    generation = start(n=2)
    first, second = (request.id for request in generation.requests)
    generation.update(EngineOutput(first, [A], num_cached_tokens=16))
    assert generation.update(EngineOutput(second, [B], "length", num_cached_tokens=32)).index == 1
    assert not generation.finished
    feed(generation, [C])
    result = generation.result()
    assert [(answer.index, answer.text) for answer in result.outputs] == [(0, "ac"), (1, "b")]
    assert (result.finished, result.num_cached_tokens) == (True, 16)
    assert (result.prompt_logprobs, result.outputs[0].cumulative_logprob) == (None, None)


def test_an_error_output_raises(start):
    generation = start()
    with pytest.raises(GenerationError, match="the logits hold a NaN"):
        generation.update(
            EngineOutput(generation.requests[0].id, [], "error", error="the logits hold a NaN")
        )
