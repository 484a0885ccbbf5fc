"""Gives vLLM's workers random weights of the size that jaxllm draws.

vLLM's own are within 0.001 of zero, norms and scales included. A GPU draws less power on such
numbers and so runs faster, and a router sends every token to the same experts.
"""

from typing import Any
from unittest.mock import patch

import torch
from vllm.model_executor.model_loader import dummy_loader, register_model_loader

from benchmarks.vllm_codes import WEIGHT_STD, fill_quantized

FP8_STD, FP8_MAX = 100.0, 448.0  # a quantised checkpoint fills e4m3's range


@register_model_loader("dummy")
class RealisticLoader(dummy_loader.DummyModelLoader):
    has_run = False

    @torch.no_grad()
    def load_weights(self, model: torch.nn.Module, model_config: Any) -> None:
        for layer in model.modules():
            filled = fill_quantized(layer)
            for name, weight in layer.named_parameters(recurse=False):
                if not weight.is_meta and name not in filled:
                    _fill(type(layer).__name__, name, weight.data)
        if any(weight.is_meta for weight in model.parameters()):
            # vLLM's loader allocates, fills and quantises these layers one by one.
            with (
                patch.object(dummy_loader, "initialize_dummy_weights"),
                patch.object(dummy_loader, "initialize_single_dummy_weight", _draw),
            ):
                super().load_weights(model, model_config)
        if hasattr(model, "draft_id_to_target_id"):
            # Loading a checkpoint sets this. Without it, EAGLE-3 reads the target's larger head.
            model.has_own_lm_head = True  # type: ignore[assignment]
        RealisticLoader.has_run = True


class WorkerExtension:
    """Naming this class makes each worker import the module, whether it was forked or spawned."""

    def has_realistic_weights(self) -> bool:
        return RealisticLoader.has_run


def _fill(layer: str, name: str, weight: torch.Tensor) -> None:
    if "Norm" in layer:
        weight.fill_(0 if "Gemma" in layer else 1)  # Gemma's norm adds 1 to its weight
    elif name == "A":
        weight.fill_(-1)  # Mamba's rate of decay. With a positive one, the state overflows.
    elif "scale" in name:
        weight.fill_(WEIGHT_STD / FP8_STD if "weight_scale" in name else 1)
    elif weight.is_floating_point():
        _draw(weight)
    elif name.endswith(("weight", "weight_packed")):  # zeros would flatter vLLM
        raise RuntimeError(f"benchmarks/vllm_codes.py does not know the format of {layer}.{name}")
    else:
        weight.zero_()  # indices, and the zero points of activations


def _draw(weight: torch.Tensor) -> None:
    if weight.dtype == torch.float8_e4m3fn:
        for matrix in weight if weight.ndim == 3 else [weight]:  # all experts at once may not fit
            wide = torch.empty_like(matrix, dtype=torch.bfloat16)
            matrix.copy_(wide.normal_(0, FP8_STD).clamp_(-FP8_MAX, FP8_MAX))
    elif weight.is_floating_point():
        weight.normal_(0, WEIGHT_STD)
