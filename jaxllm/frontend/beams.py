"""Beam search over one prompt. Each step is a batch of requests for one token."""

import heapq
from collections.abc import Container, Sequence
from dataclasses import replace

from jaxllm.frontend.prompt import Prompt
from jaxllm.types.beams import BeamSearchParams, BeamSearchSequence
from jaxllm.types.lora import LoRARequest
from jaxllm.types.outputs import PositionLogprobs


class BeamSearch:
    """Keeps the best unfinished answers, and all that have ended. The prefix cache shares pages."""

    def __init__(
        self,
        prompt: Prompt,
        params: BeamSearchParams,
        eos_token_ids: Container[int],
        lora_request: LoRARequest | None,
    ) -> None:
        self._prompt, self._params, self._eos_token_ids = prompt, params, eos_token_ids
        self.lora_request = lora_request
        self._beams = [BeamSearchSequence(list(prompt.token_ids), [], lora_request)]
        self._ended: list[BeamSearchSequence] = []

    def prompts(self, max_model_len: int) -> list[Prompt]:
        """Return the next step's prompt for each beam, or none if they fill the context."""
        if not self._beams or (
            self._beams[0].logprobs and len(self._beams[0].tokens) >= max_model_len
        ):
            return []
        return [replace(self._prompt, token_ids=beam.tokens) for beam in self._beams]

    def advance(self, candidates: Sequence[PositionLogprobs]) -> None:
        """Extend each beam by its likeliest next tokens, and keep the best."""
        going_on = []
        for beam, position in zip(self._beams, candidates, strict=True):
            for token_id, entry in position.items():
                longer = BeamSearchSequence(
                    [*beam.tokens, token_id],
                    [*beam.logprobs, position],
                    beam.lora_request,
                    beam.cum_logprob + entry.logprob,
                )
                if token_id in self._eos_token_ids and not self._params.ignore_eos:
                    self._ended.append(replace(longer, finish_reason="stop"))
                else:
                    going_on.append(longer)
        self._beams, self._ended = self._best(going_on), self._best(self._ended)

    def result(self) -> list[BeamSearchSequence]:
        cut = [replace(beam, finish_reason="length") for beam in self._beams]
        return self._best(self._ended + cut)

    def _best(self, beams: list[BeamSearchSequence]) -> list[BeamSearchSequence]:
        def score(beam: BeamSearchSequence) -> float:
            length = len(beam.tokens) - (beam.tokens[-1] in self._eos_token_ids)
            return beam.cum_logprob / length**self._params.length_penalty

        return heapq.nlargest(self._params.beam_width, beams, key=score)
