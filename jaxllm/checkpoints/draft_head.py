"""A draft head's tensors under its modules' names, from a folder of its own or the model's."""

import math
import re
from dataclasses import replace
from pathlib import Path

import numpy as np

from jaxllm.checkpoints.canonical import MISMATCH, ModelCheckpoint
from jaxllm.checkpoints.check import EMBEDDING, are_equal
from jaxllm.checkpoints.lora.pickled import read_pickled
from jaxllm.config.draft_head import DraftHeadConfig, Eagle3Config
from jaxllm.config.files import PICKLED_HEAD, has_only_a_pickle, list_folder
from jaxllm.progress import log
from jaxllm.quantization.interface import QuantizedMatrix
from jaxllm.types.errors import ConfigError
from jaxllm.types.tensor import Tensor, Widened

_LAYER, _OWN_EMBEDDING, _OFFSETS = "model.layers.0.", "embedding.weight", "vocabulary.offsets"
# By the start of a stored name, the start of ours. The first that matches counts.
_EAGLE3 = {
    "midlayer.": _LAYER,
    "layers.0.": _LAYER,
    "fc.": "model.join.",
    "fc_norm.": "model.fc_norm.",
    "input_norm.": "model.input_norm.",
    "embed_tokens.": "embedding.",
    "d2t": _OFFSETS,
}
_MTP = {  # after the model's `mtp_prefix`
    **{
        f"{inside}{theirs}.": f"model.{ours}."
        for inside in ("", "layers.0.")
        for theirs, ours in (("eh_proj", "join"), ("enorm", "enorm"), ("hnorm", "hnorm"))
    },
    "fc.": "model.join.",
    "pre_fc_norm_embedding.": "model.enorm.",
    "pre_fc_norm_hidden.": "model.hnorm.",
    **dict.fromkeys(("shared_head.norm.", "norm.", "layers.1.final_layernorm."), "norm."),
    "layers.": "model.layers.",
    "": _LAYER,
}
_SHARED = ("embed_tokens.", "shared_head.head.")  # copies of the model's
_BLOCK = re.compile(r"layers\.([0-9]{1,9})\.")


class HeadCheckpoint(ModelCheckpoint):
    """Its `model` says what the tensors show: whether the head has an embedding of its own."""

    def __init__(self, folder: Path, head: DraftHeadConfig, target: ModelCheckpoint) -> None:
        self._head, self._target = head, target
        super().__init__(folder, head)
        if isinstance(head, Eagle3Config):
            self.model = self._with_tables(head)

    def stored_name(self, name: str, expert: int | None = None) -> str:
        if prefix := self._head.mtp_prefix:  # families spell them in several ways
            return f"{prefix}* {name.removeprefix('model.')}"
        return _renamed(name, {ours: theirs for theirs, ours in reversed(_EAGLE3.items())})

    def _find_tensors(self, folder: Path) -> dict[str, Tensor]:
        if prefix := self._head.mtp_prefix:
            return self._of_mtp(super()._find_tensors(folder), prefix, folder)
        if has_only_a_pickle(list_folder(folder)):
            stored = read_pickled(folder / PICKLED_HEAD, is_head=True)
        else:
            stored = super()._find_tensors(folder)
        stored.pop("t2d", None)  # which says the same as d2t
        return {_renamed(name.removeprefix("model."), _EAGLE3): one for name, one in stored.items()}

    def _of_mtp(self, stored: dict[str, Tensor], prefix: str, folder: Path) -> dict[str, Tensor]:
        own = {name[len(prefix) :]: one for name, one in stored.items() if name.startswith(prefix)}
        if not own:
            raise ConfigError(
                f"{folder} holds no multi-token prediction layer ({prefix}*). Fine-tuning and "
                "converting often drop it. Use the original checkpoint, or another method."
            )
        later = (
            m.string for m in map(_BLOCK.match, own) if m and int(m[1]) >= self._head.num_layers
        )
        if unused := {*later, *(name for name in own if name.startswith(_SHARED))}:
            log.info(
                "Skipping %d tensors of %s*: one layer runs, with the model's embedding and head.",
                *(len(unused), prefix),
            )
        return {_renamed(name, _MTP): one for name, one in own.items() if name not in unused}

    def _settle_quantization(self) -> None:
        quantization = self.model.quantization
        if quantization and not quantization.on_load and not self._holds_quantized():
            self.model = replace(self.model, quantization=None)  # quantizers often leave it out
        super()._settle_quantization()

    def _holds_quantized(self) -> bool:
        return any(
            isinstance(one, QuantizedMatrix)
            for each in self._found.values()
            for one in each.values()
        )

    def _with_tables(self, head: Eagle3Config) -> Eagle3Config:
        """Share the target's embedding unless the head's differs, and check its token ids."""
        tensors, targets = self.tensors, self._target.tensors.get(EMBEDDING)
        own = tensors.get(_OWN_EMBEDDING)
        if own and targets and are_equal(own, targets):
            del tensors[_OWN_EMBEDDING]
        if offsets := tensors.get(_OFFSETS):
            ids = offsets.read().ravel().astype(np.int64) + np.arange(math.prod(offsets.shape))
            if len(np.unique(ids[(ids >= 0) & (ids < head.vocab_size)])) < len(ids):
                raise ConfigError(
                    f"d2t in {offsets.file} does not give each of the head's rows a token of its "
                    f"own among the model's {head.vocab_size}. {MISMATCH}"
                )
            tensors[_OFFSETS] = Widened(offsets)
        shares_head = "lm_head.weight" not in tensors and not (head.maps_vocabulary or offsets)
        shares_head &= not head.own_embedding  # of another width
        return replace(
            head,
            own_embedding=head.own_embedding or _OWN_EMBEDDING in tensors,
            maps_vocabulary=head.maps_vocabulary or offsets is not None,
            draft_vocab_size=None if shares_head else head.draft_vocab_size,
        )


def _renamed(name: str, starts: dict[str, str]) -> str:
    start = next(filter(name.startswith, starts), None)
    return name if start is None else starts[start] + name.removeprefix(start)
