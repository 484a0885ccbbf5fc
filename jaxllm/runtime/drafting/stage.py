"""A draft head on the target's devices."""

from typing import Any

import jax

from jaxllm.models.draft_heads.modules import DraftHead
from jaxllm.runtime.compile.compiler import Compiler
from jaxllm.runtime.drafting.programs import LENDING, HeadPrograms
from jaxllm.runtime.stage import Stage


class HeadStage(Stage):
    """Hands its programs the target's arrays that they read, as their last input."""

    programs: HeadPrograms

    def __init__(
        self, head: DraftHead, programs: HeadPrograms, compiler: Compiler, target: Stage
    ) -> None:
        super().__init__(head, programs, compiler)
        self.target = target

    def run(self, name: str, *inputs: Any) -> Any:
        if not name.startswith(LENDING):
            return super().run(name, *inputs)
        self.compiler[name]  # which may wait, and must not hold up an adapter's install
        with self.target.reading() as held:
            packed = held.packed if self.programs[name].packed else {}
            lent = self.programs.lent(held.weights.leaves, packed, held.state)
            return super().run(name, *inputs, lent)

    def warm_up(self, name: str) -> None:
        inputs = self.programs[name].idle_inputs
        self.run(name, *(inputs[:-1] if name.startswith(LENDING) else inputs))
        jax.block_until_ready(self._held.state)
