"""Random LoRA adapters for the checkpoints of tiny_models.py, written and run by peft."""

import warnings

import numpy as np

from tests.matching import log_softmax, reference_logits
from tests.tiny_models import reference_model

LINEARS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
ATTENTION = LINEARS[:4]
STACKS = ["experts.gate_up_proj", "experts.down_proj"]


def write_adapter(folder, base_folder, **settings):
    """`settings` are those of `adapt`."""
    adapt(reference_model(base_folder), folder, **settings)
    return folder


def adapt(base, folder, *, seed=0, safe_serialization=True, edit=None, **settings):
    """Gives `base` an adapter and saves that, after `edit(model)`. `settings` go to LoraConfig.

    Whatever its rank and alpha, each update is about a third as large as its layer's output.
    """
    import torch
    from peft import LoraConfig, get_peft_model
    from peft.tuners.lora import LoraLayer

    generator = torch.Generator().manual_seed(seed)
    config = LoraConfig(**{"r": 8, "lora_alpha": 16, "target_modules": LINEARS} | settings)
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")  # peft says that it saves the tables of embedding and head
        model = get_peft_model(base, config)
        for layer in model.modules():
            if not isinstance(layer, LoraLayer):
                continue
            if layer.lora_embedding_A:
                a, b = layer.lora_embedding_A["default"], layer.lora_embedding_B["default"]
            else:
                a, b = layer.lora_A["default"].weight, layer.lora_B["default"].weight
            width = len(b) if layer.lora_embedding_A else a.shape[1]
            a.copy_(torch.randn(a.shape, generator=generator) / width**0.5)
            size = 0.5 / layer.scaling["default"] / layer.r["default"] ** 0.5
            b.copy_(size * torch.randn(b.shape, generator=generator))
        if edit:
            edit(model)
        model.save_pretrained(str(folder), safe_serialization=safe_serialization)
    return model.eval().requires_grad_(False)


def reference_with_adapter(base_folder, adapter_folder, dtype="float32"):
    """The base model with the adapter, unmerged, as peft runs it."""
    from peft import PeftModel

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model = PeftModel.from_pretrained(reference_model(base_folder, dtype), str(adapter_folder))
    return model.eval().requires_grad_(False)


def reference_for(base_folder, request, dtype="float32"):
    """The model that a `LoRARequest`, or None, asks for."""
    if request is None:
        return reference_model(base_folder, dtype)
    return reference_with_adapter(base_folder, request.lora_path, dtype)


def assert_as_close_as_peft(outputs, base_folder, requests, dtype):
    """Logprobs in 16 bits are about as far from peft's in float32 as peft's own in that type."""
    ours, theirs = [], []
    for output, request in zip(outputs, requests, strict=True):
        (answer,) = output.outputs
        ids = [*output.prompt_token_ids, *answer.token_ids[:-1]]
        exact, rounded = (
            log_softmax(reference_logits(reference_for(base_folder, request, each), ids))
            for each in ("float32", dtype)
        )
        for position, top in enumerate(answer.logprobs, len(output.prompt_token_ids) - 1):
            ours += [abs(entry.logprob - exact[position, token]) for token, entry in top.items()]
            theirs += [abs(rounded[position, token] - exact[position, token]) for token in top]
    print(f"Mean error: {np.mean(ours):.4f}, and peft's {np.mean(theirs):.4f}.")
    print(f"Largest: {max(ours):.4f}, and peft's {max(theirs):.4f}.")
    assert np.mean(ours) <= 1.5 * np.mean(theirs)
    assert max(ours) <= 2 * max(theirs)
