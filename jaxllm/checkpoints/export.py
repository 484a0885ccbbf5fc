"""A checkpoint's tensors in the form that a converted one stores. They are read when asked for."""

from jaxllm.checkpoints.canonical import ModelCheckpoint
from jaxllm.checkpoints.check import EMBEDDING, HEAD
from jaxllm.checkpoints.views import Experts, stack, unstack
from jaxllm.quantization.registry import format_for
from jaxllm.quantization.scales import largest_scale
from jaxllm.types.tensor import Tensor, scalar


def exported(checkpoint: ModelCheckpoint) -> dict[str, Tensor]:
    """Return the tensors by name. Read them in order: reading a weight may compute its scales."""
    tensors: dict[str, Tensor] = {}
    for name, tensor in sorted(checkpoint.tensors.items()):
        if name == _tied_copy(checkpoint):
            continue
        module = name.removesuffix(".weight")
        format = format_for(checkpoint.model.quantization, module)
        for kind, each in format.export(unstack(tensor)).items():
            stored = name if kind == "weight" else f"{module}.{kind}"
            tensors[stored] = stack(each) if isinstance(tensor, Experts) else each[0]
    for name, scale in checkpoint.stored_cache_scales.items():
        tensors[name] = scalar(largest_scale([scale]))
    return tensors


def _tied_copy(checkpoint: ModelCheckpoint) -> str | None:
    if not checkpoint.model.tie_word_embeddings:
        return None
    has_only_head = checkpoint.tensors[EMBEDDING] is checkpoint.tensors.get(HEAD)
    return EMBEDDING if has_only_head else HEAD
