"""Beam search, against transformers'."""

import pytest
import torch

from jaxllm import RequestError, SamplingParams
from jaxllm.frontend import Prompt
from jaxllm.frontend.beams import BeamSearch
from jaxllm.sampling_params import BeamSearchParams
from jaxllm.types.outputs import Logprob
from tests.tiny_models import reference_model

PROMPTS = [[5, 9, 14, 3], list(range(20, 45))]


@pytest.mark.parametrize("concurrency_limit", [None, 1])
def test_the_beams_are_those_that_transformers_finds(llm, tiny, concurrency_limit):
    params = BeamSearchParams(beam_width=4, max_tokens=6, ignore_eos=True)
    outputs = llm.beam_search(PROMPTS, params, concurrency_limit=concurrency_limit)
    for prompt, output in zip(PROMPTS, outputs, strict=True):
        theirs = reference_model(tiny()).generate(
            torch.tensor([prompt]),
            num_beams=4,
            num_return_sequences=4,
            max_new_tokens=6,
            do_sample=False,
            length_penalty=0.0,
            eos_token_id=None,
            pad_token_id=0,
            return_dict_in_generate=True,
            output_scores=True,
        )
        assert [beam.tokens for beam in output.sequences] == theirs.sequences.tolist()
        totals = [beam.cum_logprob for beam in output.sequences]
        assert totals == pytest.approx(theirs.sequences_scores.tolist(), abs=1e-3)
        assert output.sequences[0].text == llm.get_tokenizer().decode(output.sequences[0].tokens)


def test_one_beam_is_greedy_and_stops_where_the_context_ends(llm):
    prompt = list(range(3, 64))
    [output] = llm.beam_search([prompt], BeamSearchParams(1, max_tokens=9, ignore_eos=True))
    greedy = SamplingParams(temperature=0, max_tokens=9, ignore_eos=True)
    [answer] = llm.generate([prompt], greedy, use_tqdm=False)[0].outputs
    assert [beam.tokens for beam in output.sequences] == [prompt + answer.token_ids]
    assert output.sequences[0].finish_reason == "length"


@pytest.mark.parametrize(("length_penalty", "best"), [(0.0, [7, 0]), (2.0, [7, 1, 2])])
def test_an_answer_that_has_ended_competes_by_the_length_penalty(length_penalty, best):
    search = BeamSearch(Prompt([7]), BeamSearchParams(1, 2, False, 0, length_penalty), {0}, None)
    search.advance([{0: Logprob(-1.0), 1: Logprob(-1.5)}])
    search.advance([{2: Logprob(-1.5), 3: Logprob(-9.0)}])
    assert [beam.tokens for beam in search.result()] == [best]


def test_bad_settings_are_refused(llm):
    with pytest.raises(RequestError, match="beam_width must be an integer from 1 to 10"):
        BeamSearchParams(11, 4)
    with pytest.raises(RequestError, match="structured_outputs"):
        BeamSearchParams(2, 4, structured_outputs={"regex": "a"})
    with pytest.raises(RequestError, match="must be a BeamSearchParams"):
        llm.beam_search(PROMPTS, SamplingParams())
    with pytest.raises(RequestError, match="has 64 tokens"):
        llm.beam_search([[1] * 64], BeamSearchParams(2, 4))
