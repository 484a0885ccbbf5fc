"""KV cache groups: layers grouped by the window of their state, so that local ones can free pages.

All groups share the same arrays, one for each layer of a group, and have page tables of their own.
So any page can serve any group.

All pages have the same bytes. Where layers keep different amounts for a token, a row of pages
covers more tokens, and a group of wide layers has several pages in it. The scheduler sees each of
those as a group of its own.

A failed token leaves a NaN among a page's keys, which is harmless only while they stay keys. So a
layer with fewer heads splits each page into smaller ones, whose keys lie where other layers' do.
"""

from collections.abc import Mapping, Sequence
from itertools import batched, chain, pairwise, starmap, zip_longest
from typing import NamedTuple

from jaxllm.config.model import ModelConfig
from jaxllm.types.window import AttentionWindow

MAX_GROUPS = 8  # each costs the host time


class PageShape(NamedTuple):
    """How a layer lays a row's tokens out."""

    pieces: int = 1  # its pages in a row, which take the row's tokens in turn
    splits: int = 1  # the pages that its kernels and its page table see in each of those

    @property
    def entries(self) -> int:
        """The entries of its page table for a row."""
        return self.pieces * self.splits


class Group(NamedTuple):
    window: AttentionWindow | None
    layers: tuple[int, ...]
    shape: PageShape = PageShape()


def group_layers(
    model: ModelConfig,
    max_model_len: int,
    stage_starts: Sequence[int] = (0,),
    shapes: Mapping[int, PageShape] | None = None,
) -> tuple[Group, ...]:
    """Return the grouping that wastes the least memory, with full-attention layers first.

    A group that is short of layers leaves part of its pages unused.
    The stages of a pipeline share the page tables, so a group takes its layers from all of them.
    `shapes` has each layer's, if they differ.
    """
    if model.is_encoder:
        return one_group(model)
    stages = stage_layers(stage_starts, model.num_layers)

    def kinds(length: int) -> list[Group]:
        """Return the layers by kind, where a window of `length` or more frees no pages."""
        found: dict[tuple[AttentionWindow | None, PageShape], list[int]] = {}
        for index in model.paged_layers:
            window = model.layers[index].window
            window = window if window and window.size < length else None
            found.setdefault((window, shapes[index] if shapes else PageShape()), []).append(index)
        groups = (Group(window, tuple(layers), shape) for (window, shape), layers in found.items())
        return sorted(groups, key=lambda group: group.window is not None)

    def split(size: int, length: int) -> tuple[Group, ...]:
        return tuple(
            Group(window, tuple(chain(*batches)), shape)
            for window, layers, shape in kinds(length)
            for batches in zip_longest(
                *(batched(filter(stage.__contains__, layers), size) for stage in stages),
                fillvalue=(),
            )
        )

    def cost(groups: tuple[Group, ...]) -> int:
        """Return the memory of a short request, times that of the longest."""
        windows = windows_of(groups)
        longest = sum(window.size if window else max_model_len for window in windows)
        arrays = max(count_arrays(within(groups, stage)) for stage in stages)
        return arrays**2 * len(windows) * longest

    splits = (split(size, max_model_len) for size in range(max(map(len, stages)), 0, -1))
    allowed = (groups for groups in splits if len(groups) <= MAX_GROUPS)
    return min([tuple(kinds(0)), *allowed], key=cost)


def windows_of(groups: Sequence[Group]) -> tuple[AttentionWindow | None, ...]:
    """Return the window of each page in a row."""
    return tuple(group.window for group in groups for _ in range(group.shape.pieces))


def one_group(model: ModelConfig) -> tuple[Group, ...]:
    """Return a single group of all layers, in which local layers keep every page too."""
    return (Group(None, model.paged_layers),)


def stage_layers(stage_starts: Sequence[int], num_layers: int) -> list[range]:
    return list(starmap(range, pairwise([*stage_starts, num_layers])))


def within(groups: Sequence[Group], layers: range) -> tuple[Group, ...]:
    """Return the groups with only the layers of one stage. Some may be empty."""
    return tuple(
        group._replace(layers=tuple(filter(layers.__contains__, group.layers))) for group in groups
    )


def count_arrays(groups: Sequence[Group]) -> int:
    """Return the number of the cache's arrays. A stage of only recurrent layers has an idle one."""
    return max(1, *(len(group.layers) for group in groups))
