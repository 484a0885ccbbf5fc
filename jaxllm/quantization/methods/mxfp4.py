"""The method `mxfp4`, which quantizes only experts."""

from jaxllm.config.quantization import Mxfp4Scheme
from jaxllm.config.settings import Settings
from jaxllm.quantization.methods.rules import Rule


def read(settings: Settings) -> list[Rule]:
    return [Rule(Mxfp4Scheme(element="mxfp4", group=32), ("Experts",))]
