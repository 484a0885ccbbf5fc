"""Opens what the reference reads: the checkpoint or the dummy weights, and the adapters."""

from jaxllm.checkpoints.canonical import ModelCheckpoint
from jaxllm.checkpoints.dummy import DummyCheckpoint
from jaxllm.checkpoints.lora.peft import Adaptable, read_adapter
from jaxllm.checkpoints.lora.peft_experts import of_expert
from jaxllm.config.engine import EngineConfig
from jaxllm.config.names import TOWER
from jaxllm.hub.fetch import fetch_weights
from jaxllm.types.requests import AdapterRef
from jaxllm.verify.reference.weights import EMBEDDING, HEAD, Adapter, Stored


def open_weights(config: EngineConfig) -> Stored:
    if config.options.load_format == "dummy":
        return DummyCheckpoint(config.model, config.options.seed)
    return ModelCheckpoint(fetch_weights(config.options), config.model)


def open_adapter(adapter: AdapterRef, stored: Stored, max_rank: int) -> Adapter:
    model = stored.model
    modules = {
        of_expert(name.removesuffix(".weight"), expert): (tensor.shape[-1], tensor.shape[-2])
        for name, tensor in stored.tensors.items()
        if len(tensor.shape) > 1 and name.endswith(".weight") and not name.startswith(TOWER)
        for expert in (range(tensor.shape[0]) if len(tensor.shape) == 3 else [None])
    }
    table = (model.vocab_size, model.hidden_size)
    modules |= {EMBEDDING: table, HEAD: table[::-1]}
    adaptable = Adaptable(modules, model.names, model.moe)
    base = stored if isinstance(stored, ModelCheckpoint) else None
    return read_adapter(adapter, adaptable, max_rank, base)
