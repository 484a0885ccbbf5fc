import random

from jaxllm.engine.page_keys import OpenPrompts
from jaxllm.engine.sequence import Sequence
from jaxllm.speculation.ngram import NgramProposer
from jaxllm.types.requests import EngineRequest, SamplerSettings
from jaxllm.types.step import Speculation
from jaxllm.types.token_ids import TokenIds
from tests.engine.simulator import Rig


def request_of(tokens, **sampler):
    return EngineRequest(
        id=0,
        prompt_token_ids=TokenIds.of(tokens),
        max_tokens=99,
        sampler=SamplerSettings(**sampler),
    )


def sequence(tokens):
    request = request_of(tokens)
    return Sequence(request, OpenPrompts(page_size=4).keys_of(request))


def looked_up(tokens, count, shortest, longest):
    for length in range(longest, shortest - 1, -1):
        for end in range(len(tokens) - 1, length - 1, -1):
            if tokens[end - length : end] == tokens[-length:]:
                copied = list(tokens)
                for offset in range(count):
                    copied.append(copied[end + offset])
                return copied[len(tokens) :]
    return []


def test_the_draft_is_what_last_followed_the_longest_match():
    rng, alphabet = random.Random(0), [0, 1, 256, 257, 65536]  # whose bytes also match out of step
    for _ in range(200):
        shortest = rng.randint(1, 3)
        lookup = (shortest, shortest + rng.randrange(3))
        growing = sequence(rng.choices(alphabet, k=rng.randint(1, 20)))
        for _ in range(10):
            expected = looked_up(growing.tokens(0, growing.length), 4, *lookup)
            assert NgramProposer(*lookup).propose(growing, 4) == expected
            growing.append(rng.choice(alphabet), None)


def test_a_request_with_a_penalty_gets_no_draft_tokens():
    def num_draft_tokens(**sampler):
        rig = Rig(speculation=Speculation(4, (1, 1)), depth=1)
        rig.finish(request_of([1, 2, 1], **sampler))
        return rig.scheduler.stats().num_draft_tokens

    assert num_draft_tokens()
    for penalty in ("presence_penalty", "frequency_penalty", "repetition_penalty"):
        assert not num_draft_tokens(**{penalty: 1.5})
