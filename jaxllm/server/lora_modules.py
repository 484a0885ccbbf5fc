"""The adapters of --lora-modules: checked before the model loads, and loaded before it serves."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from jaxllm.checkpoints.lora.rank import needed_rank
from jaxllm.config.options import EngineOptions
from jaxllm.hub.adapter_files import fetch_adapter
from jaxllm.launch import Client
from jaxllm.progress import log, phase
from jaxllm.server.options import LoraModule
from jaxllm.types.errors import ConfigError, RequestError


def check(
    modules: Sequence[LoraModule], options: EngineOptions, served_names: Sequence[str]
) -> None:
    """Download the adapters, and refuse what can be refused without the model's weights."""
    for module in modules:
        with _blamed_on(module):
            needed_rank(fetch_adapter(module.path, options), options.max_lora_rank)
        if module.base_model_name not in (None, options.model, *served_names):
            log.warning(
                "Adapter %r has the base_model_name %r, but will be applied to %r.",
                module.name,
                module.base_model_name,
                options.model,
            )


def load(modules: Sequence[LoraModule], client: Client) -> None:
    if not modules:
        return
    with phase("Loading adapters", len(modules), unit="adapter") as advance:
        for module in modules:
            with _blamed_on(module):
                client.adapters.load(module.name, module.path)
            advance(1)


@contextmanager
def _blamed_on(module: LoraModule) -> Iterator[None]:
    try:
        yield
    except (RequestError, ConfigError) as error:
        raise ConfigError(f"--lora-modules {module.name!r}: {error}") from None
