"""The method `modelopt`, from config.json or from hf_quant_config.json."""

from jaxllm.config.quantization import Fp8Scheme, ModelOptFp4Scheme, Scheme
from jaxllm.config.settings import Settings
from jaxllm.quantization.methods.rules import Rule, require

_ALGORITHMS: dict[str, Scheme] = {
    "FP8": Fp8Scheme(activations="static"),
    "FP8_PER_CHANNEL_PER_TOKEN": Fp8Scheme(),
    "FP8_PB_WO": Fp8Scheme(block=(128, 128), activations=None),
    "NVFP4": ModelOptFp4Scheme(element="nvfp4", group=16, quantizes_inputs=True),
    "W4A16_NVFP4": ModelOptFp4Scheme(element="nvfp4", group=16),
}


def read(settings: Settings) -> list[Rule]:
    if _algorithm(settings) != "MIXED_PRECISION":
        return [Rule(_scheme(settings))]
    key, modules = "quantized_layers", dict[Scheme, list[str]]()
    if not (layers := settings.section(key)).values:
        raise settings.invalid(key, "the scheme of each quantized module")
    for module in layers.values:
        modules.setdefault(_scheme(layers.section(module)), []).append(module)
    return [Rule(scheme, tuple(names), key) for scheme, names in modules.items()]


def _algorithm(settings: Settings) -> str:
    return str(settings.get("quant_algo")).upper()  # ModelOpt writes some in lower case


def _scheme(settings: Settings) -> Scheme:
    if (name := _algorithm(settings)) not in _ALGORITHMS:
        require(settings, "ModelOpt", quant_algo=())
    scheme = _ALGORITHMS[name]
    if group := scheme.block and scheme.block[1] if isinstance(scheme, Fp8Scheme) else scheme.group:
        require(settings, name, group_size=(None, group))
    return scheme
