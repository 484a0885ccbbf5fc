"""A model's own multi-token prediction layer, as a draft head."""

from dataclasses import replace

from jaxllm.config.draft_head import MtpConfig
from jaxllm.config.model import ModelConfig
from jaxllm.config.quantization import Quantization
from jaxllm.types.errors import ConfigError


def mtp_of(target: ModelConfig, name: str) -> MtpConfig:
    """Return the head whose block is like the target's last that attends.

    Of several such layers only the first runs, again for each draft token.
    """
    if target.mtp_prefix is None:
        raise ConfigError(
            f"{name!r} has no multi-token prediction layer that jaxllm runs. Use the method ngram, "
            "an EAGLE-3 head or a draft model."
        )
    like = target.paged_layers[-1]
    return MtpConfig(
        model_type=target.model_type,
        vocab_size=target.vocab_size,
        hidden_size=target.hidden_size,
        layers=(target.layers[like],),
        norm=target.norm,
        max_length=target.max_length,
        logit_scale=target.logit_scale,
        quantization=target.quantization and _for_layer(target.quantization, like),
        names=target.names,
        mtp_prefix=target.mtp_prefix,
        taps=(target.num_layers,),
        target_hidden_size=target.hidden_size,
        norm_output=True,
    )


def _for_layer(quantization: Quantization, index: int) -> Quantization:
    """Return one layer's schemes, as those of layer 0. The stored tensors outrank them."""
    old, new = f"model.layers.{index}.", "model.layers.0."
    return replace(
        quantization,
        modules=tuple(name.replace(old, new) for name in quantization.modules if old in name),
        exceptions=tuple(
            (name.replace(old, new), scheme)
            for name, scheme in quantization.exceptions
            if old in name
        ),
    )
