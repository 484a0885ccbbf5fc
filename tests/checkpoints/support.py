"""Loads a checkpoint's weights with no engine, and alters its tensors."""

from dataclasses import replace

import jax
import torch

from jaxllm.checkpoints import load
from jaxllm.checkpoints.canonical import ModelCheckpoint
from jaxllm.checkpoints.check import check_tensors
from jaxllm.models.decoder import Model
from jaxllm.parallel.weight import named_weights
from tests.layouts import layout_of


def opened(folder, size=1, **options):
    """The checkpoint, the model and its layout, as a start has them before it loads."""
    layout = layout_of(folder, tensor_parallel_size=size, **{"dtype": "float32"} | options)
    checkpoint = ModelCheckpoint(folder, layout.model)
    model = Model(layout := replace(layout, model=checkpoint.model))
    check_tensors(checkpoint, model, layout)
    return checkpoint, model, layout


def loaded(folder, size=1, **options):
    """Each weight by the name of its first part."""
    checkpoint, model, layout = opened(folder, size, **options)
    return by_name(model, load.load_weights(checkpoint, model, layout))


def by_name(model, leaves):
    leaves = list(leaves)
    for leaf, like in zip(leaves, jax.tree.leaves(model), strict=True):
        assert (leaf.shape, leaf.dtype) == (like.shape, like.dtype)
        assert leaf.sharding.is_equivalent_to(like.sharding, leaf.ndim)
    filled = jax.tree.unflatten(jax.tree.structure(model), leaves)
    return {names[0]: weight.get_value() for weight, names in named_weights(filled)}


def fuse(kinds, inputs_first):
    """A change that stacks each layer's experts, and names the result by `kinds`."""

    def change(tensors):
        changed = {name: None for name in tensors if ".experts." in name}
        for owner in {name.partition(".experts.")[0] + ".experts" for name in changed}:
            count = sum(
                name.startswith(owner) and name.endswith("up_proj.weight") for name in tensors
            )
            for fused in ("gate_up", "down"):
                for kind, suffix in kinds.items():
                    each = [
                        torch.cat(
                            [
                                tensors[f"{owner}.{e}.{part}_proj.{kind}"]
                                for part in fused.split("_")
                            ]
                        )
                        for e in range(count)
                    ]
                    stacked = torch.stack(each)
                    changed[f"{owner}.{fused}_proj{suffix}"] = (
                        stacked.mT if inputs_first else stacked
                    )
        return changed

    return change


def with_last(name, value):
    def change(tensors):
        tensor = tensors[name].float()
        tensor.view(-1)[-1] = value
        return {name: tensor.to(tensors[name].dtype)}

    return change
