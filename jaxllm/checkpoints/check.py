"""Refuses a checkpoint that does not hold exactly a model's tensors, before any weight is read."""

from collections.abc import Iterable

import numpy as np
from flax import nnx

from jaxllm.checkpoints.canonical import MISMATCH, ModelCheckpoint
from jaxllm.checkpoints.views import unstack
from jaxllm.config.names import TOWER
from jaxllm.config.quantization import OTHER_CHECKPOINT
from jaxllm.models.purpose import EAGLE_WAY_OUT
from jaxllm.parallel.sharding import Layout
from jaxllm.parallel.weight import named_weights
from jaxllm.progress import log
from jaxllm.quantization.formats.dense import DENSE
from jaxllm.quantization.interface import QuantizedMatrix
from jaxllm.quantization.registry import format_of
from jaxllm.types.errors import ConfigError
from jaxllm.types.tensor import FLOAT_TYPES, Tensor

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
_NO_TOWER = "It has no vision tower: pass --language-model-only to serve text."
_EAGLE_INPUTS = ("fc.weight", "model.fc.weight")


def check_tensors(checkpoint: ModelCheckpoint, model: nnx.Module, layout: Layout) -> None:
    stored, weights = checkpoint.tensors, named_weights(model)
    shapes = {
        name: tuple(map(layout.size, source.axes))
        for weight, names in weights
        for source, name in zip(weight.sources, names, strict=True)
        if source.axes
    }
    if not stored.keys().isdisjoint(_EAGLE_INPUTS):  # the first drafts' configs do not show it
        raise ConfigError(f"The checkpoint is an EAGLE draft. {EAGLE_WAY_OUT}")
    if EMBEDDING not in stored and EMBEDDING.removeprefix("model.") in stored:
        raise ConfigError(
            "The checkpoint was saved from a bare model, whose tensor names lack 'model.'. "
            "Embedding models are saved so: to embed with it, add --runner pooling. If it was "
            "trained to generate, load it with transformers' AutoModelForCausalLM, and save that."
        )
    if layout.model.tie_word_embeddings and HEAD in stored:
        stored.setdefault(EMBEDDING, stored[HEAD])  # some tools keep this one of the tied pair
    if missing := shapes.keys() - stored.keys():
        names = map(checkpoint.stored_name, missing)
        is_text_only = not any(name.startswith(TOWER) for name in stored)
        advice = _NO_TOWER if is_text_only and min(missing).startswith(TOWER) else MISMATCH
        raise ConfigError(f"The checkpoint lacks {_listed(names)}. {advice}")
    for name, shape in shapes.items():
        for tensor in unstack(stored[name]):
            _check_tensor(tensor, shape[-2:])
    extra = {name for name in stored.keys() - shapes.keys() if not _is_idle_bias(name, stored)}
    if HEAD in extra and not are_equal(stored[HEAD], stored[EMBEDDING]):
        raise ConfigError(
            f"config.json ties the output head to the embedding, but the checkpoint's {HEAD} "
            'differs from it. Set "tie_word_embeddings" to false to use that head.'
        )
    if unused := {tensor.name for name in extra - {HEAD} for tensor in unstack(stored[name])}:
        raise ConfigError(
            f"The checkpoint holds {_listed(unused)}, which this {layout.model.model_type} model "
            f"would not use. {MISMATCH}"
        )

    widened = [
        tensor.name
        for weight, names in weights
        if weight.sources[0].axes and format_of(weight, names, layout) is DENSE
        for name in names
        for tensor in unstack(stored[name])
        if isinstance(tensor, QuantizedMatrix)
    ]
    if widened and (quantization := layout.model.quantization):
        log.info(
            "Widening %s from %s to %s. Routers, the embedding, the head and a vision tower never "
            "run quantized, nor do a layer's experts if only some of them are quantized.",
            *(_listed(widened), quantization.name, layout.dtype),
        )


def _check_tensor(tensor: Tensor, shape: tuple[int, ...]) -> None:
    if tensor.shape != shape:
        raise ConfigError(
            f"{tensor.name} in {tensor.file} has the shape {list(tensor.shape)}, but config.json "
            f"implies {list(shape)}. {MISMATCH}"
        )
    if tensor.dtype.name not in FLOAT_TYPES:
        raise ConfigError(
            f"{tensor.name} in {tensor.file} is stored as {tensor.dtype.name}, which is no format "
            f"that jaxllm reads there. {OTHER_CHECKPOINT}"
        )


def _is_idle_bias(name: str, stored: dict[str, Tensor]) -> bool:
    """Whether it is all zeros, as AutoGPTQ gives every quantized module that has no bias."""
    weight = stored.get(name.removesuffix(".bias") + ".weight")
    is_quantized = weight is not None and isinstance(unstack(weight)[0], QuantizedMatrix)
    return is_quantized and not any(one.read().any() for one in unstack(stored[name]))


def are_equal(a: Tensor, b: Tensor, rows: int = 4096) -> bool:
    blocks = ((slice(start, start + rows),) for start in range(0, a.shape[0], rows))
    return a.shape == b.shape and all(
        np.array_equal(a.read(i).astype(np.float32), b.read(i).astype(np.float32)) for i in blocks
    )


def _listed(names: Iterable[str], most: int = 3) -> str:
    ordered = sorted(names)
    more = f" and {len(ordered) - most} more tensors" if len(ordered) > most else ""
    return ", ".join(map(repr, ordered[:most])) + more
