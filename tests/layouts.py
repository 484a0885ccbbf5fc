from jaxllm.config.options import EngineOptions
from jaxllm.models.resolve import resolve
from jaxllm.runtime.devices.layouts import choose_layout


def config_of(folder, **options):
    return resolve(EngineOptions(model=folder, load_format="dummy", **options))


def layout_of(folder, **options):
    return choose_layout(config_of(folder, **options))
