"""Divides a model's layers among the stages of a pipeline."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from itertools import accumulate, pairwise

from jaxllm.layers.groups import stage_layers
from jaxllm.models.decoder import Model
from jaxllm.parallel.sharding import Layout, bytes_per_device


def balance(model: Model, stages: int) -> tuple[int, ...]:
    """Return the first layer of each stage, such that they hold about as many bytes of weights."""
    if stages == 1:
        return (0,)
    decoder, starts = model.model, model.possible_stage_starts
    sizes = list(map(bytes_per_device, decoder.layers))
    sizes[0] += bytes_per_device([decoder.embed_tokens, decoder.layer_inputs, model.vision])
    if model.lm_head is not None:  # which has no weight of its own if it is tied
        sizes[-1] += bytes_per_device(model.lm_head) or bytes_per_device(decoder.embed_tokens)
    runs = [sum(sizes[start:end]) for start, end in pairwise([*starts, len(sizes)])]
    return tuple(starts[index] for index in split_evenly(runs, stages))


def split_evenly(sizes: Sequence[int], parts: int) -> tuple[int, ...]:
    """Return where each part starts, so the largest sum is least, then the next, and so on."""
    before = [0, *accumulate(sizes)]

    @cache
    def best(start: int, parts: int) -> tuple[list[int], tuple[int, ...]]:
        if parts == 1:
            return [before[-1] - before[start]], (start,)
        rests = (best(stop, parts - 1) for stop in range(start + 1, len(sizes) - parts + 2))
        return min(
            (sorted([before[starts[0]] - before[start], *sums], reverse=True), (start, *starts))
            for sums, starts in rests
        )

    return best(0, parts)[1]


def stage_layouts(layouts: Sequence[Layout], stage_starts: Sequence[int]) -> list[Layout]:
    """Cuts each layout of the whole model down to its stage."""
    if len(layouts) == 1:
        return list(layouts)
    layers = stage_layers(stage_starts, layouts[0].model.num_layers)
    return [replace(layout, stage=own) for layout, own in zip(layouts, layers, strict=True)]
