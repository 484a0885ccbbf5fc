"""The architectures of draft heads: one block that drafts tokens from a model's hidden states."""

from dataclasses import dataclass

from jaxllm.config.model import ModelConfig


@dataclass(frozen=True, kw_only=True)
class DraftHeadConfig(ModelConfig):
    """A small model that predicts a token from the hidden states two positions before it.

    It also reads the embedding of the token between. To go further, it reads its own output.

    `vocab_size` is the target's.
    """

    # The target's layers whose inputs it reads. One past the last is the final norm's output.
    taps: tuple[int, ...]
    target_hidden_size: int
    norm_output: bool  # it reads its own output after the final norm
    own_embedding: bool = False  # or else it has the target's
    draft_vocab_size: int | None = None  # of its own output head. None means the target's head.


@dataclass(frozen=True, kw_only=True)
class Eagle3Config(DraftHeadConfig):
    """`fc` joins the taps. Attention reads that beside the embedding, each through a norm."""

    norm_before_fc: bool = False  # `input_norm`, on all taps at once
    norm_each_tap: bool = False  # `fc_norm`
    norm_before_residual: bool = False
    maps_vocabulary: bool = False  # row i of its head is the token i + `d2t`[i]


@dataclass(frozen=True, kw_only=True)
class MtpConfig(DraftHeadConfig):
    """A projection joins the embedding and the hidden state, for a block like the target's."""
