"""KV cache groups: layers grouped by the window of their state, so that local ones can free pages.

All groups share the same arrays, one for each layer of a group, and have page tables of their own.
So any page can serve any group.
"""

from collections.abc import Sequence
from itertools import batched, chain, pairwise, starmap, zip_longest
from typing import NamedTuple

from jaxllm.config.model import ModelConfig
from jaxllm.types.window import AttentionWindow

MAX_GROUPS = 8  # each costs the host time


class Group(NamedTuple):
    window: AttentionWindow | None
    layers: tuple[int, ...]


def group_layers(
    model: ModelConfig, max_model_len: int, stage_starts: Sequence[int] = (0,)
) -> tuple[Group, ...]:
    """Return the grouping that wastes the least memory, with full-attention layers first.

    A group that is short of layers leaves part of its pages unused.
    The stages of a pipeline share the page tables, so a group takes its layers from all of them.
    """
    stages = stage_layers(stage_starts, model.num_layers)
    kinds: dict[AttentionWindow | None, list[int]] = {None: []}
    for index in model.paged_layers:
        window = model.layers[index].window
        is_local = window and window.size < max_model_len
        kinds.setdefault(window if is_local else None, []).append(index)

    def split(size: int) -> tuple[Group, ...]:
        return tuple(
            Group(window, tuple(chain(*batches)))
            for window, layers in kinds.items()
            for batches in zip_longest(
                *(batched(filter(stage.__contains__, layers), size) for stage in stages),
                fillvalue=(),
            )
        )

    def cost(groups: tuple[Group, ...]) -> int:
        """Return the memory of a short request, times that of the longest."""
        longest = sum(group.window.size if group.window else max_model_len for group in groups)
        arrays = max(count_arrays(within(groups, stage)) for stage in stages)
        return arrays**2 * len(groups) * longest

    whole = one_group(model)
    splits = map(split, range(max(map(len, stages)), 0, -1))
    return min([whole, *(groups for groups in splits if len(groups) <= MAX_GROUPS)], key=cost)


def one_group(model: ModelConfig) -> tuple[Group, ...]:
    """Return a single group of all layers, in which local layers keep every page too."""
    return (Group(None, model.paged_layers),)


def stage_layers(stage_starts: Sequence[int], num_layers: int) -> list[range]:
    return list(starmap(range, pairwise([*stage_starts, num_layers])))


def within(groups: Sequence[Group], layers: range) -> tuple[Group, ...]:
    """Return the groups with only the layers of one stage. Some may be empty."""
    return tuple(Group(window, tuple(filter(layers.__contains__, all_))) for window, all_ in groups)


def count_arrays(groups: Sequence[Group]) -> int:
    """Return the number of the cache's arrays. A stage of only recurrent layers has an idle one."""
    return max(1, *(len(group.layers) for group in groups))
