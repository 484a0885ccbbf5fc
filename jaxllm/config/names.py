"""The name map: what a family calls its modules, on disk and in transformers' memory.

Canonical names are paths in the model, such as `model.layers.0.self_attn.q_proj`. With experts,
there are `mlp.router`, `mlp.shared_expert.up_proj` and so on.
`mlp.experts.up_proj` stands for all of a layer's experts, and `mlp.experts.gate_up_proj` for a
tensor that fuses two projections. Those of a vision tower and its projector start with `vision.`.
"""

import re
from dataclasses import dataclass

# Replacements, in order, of a canonical part of a name. `^` is its start, and it ends with a dot.
type Spelling = tuple[tuple[str, str], ...]

TOWER = "vision."

_EXPERT = re.compile(r"(?<=\.experts\.)([0-9]{1,9})\.")


@dataclass(frozen=True)
class Names:
    """Maps names of modules, or of their tensors, between the canonical form and a family's."""

    spellings: tuple[Spelling, ...] = ((),)  # the first is the published checkpoints'
    tower: tuple[Spelling, ...] = ()  # the same for a vision tower, the longest prefixes first

    def spelled(self, canonical: str, expert: int | None = None) -> tuple[str, ...]:
        """Return the family's names for it, the stored one first. `expert` picks one expert."""
        names = []
        for spelling in self.tower if canonical.startswith(TOWER) else self.spellings:
            name = f"^{canonical}."
            for ours, theirs in spelling:
                name = name.replace(ours, theirs)
            if expert is not None:
                name = name.replace(".experts.", f".experts.{expert}.")
            names.append(name[1:-1])
        return tuple(dict.fromkeys(names))

    def canonical(self, spelled: str) -> tuple[str, int | None]:
        """Return the canonical form of a name, and the expert's number if it has one."""
        name = f"^{spelled}."
        for spelling in self.tower:
            if (ours := _unspelled(name, spelling)).startswith(f"^{TOWER}"):
                return ours[1:-1], None
        expert = _EXPERT.search(name)
        name = _EXPERT.sub("", name, count=1)
        for spelling in self.spellings:
            name = _unspelled(name, spelling)
        return name[1:-1], int(expert[1]) if expert else None


def _unspelled(name: str, spelling: Spelling) -> str:
    for ours, theirs in reversed(spelling):
        if theirs not in ours or ours not in name:  # or another spelling has replaced it
            name = name.replace(theirs, ours)
    return name
