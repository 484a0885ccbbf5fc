"""The method `awq`."""

from jaxllm.config.quantization import AwqScheme
from jaxllm.config.settings import Settings
from jaxllm.quantization.methods.rules import Rule, group_size, require

_GEMM = (None, "gemm", "GEMM")


def read(settings: Settings) -> list[Rule]:
    older = {"bits": settings.get("w_bit"), "group_size": settings.get("q_group_size")}
    settings = settings.updated(older | settings.values)
    require(settings, "AWQ", bits=(4,), version=_GEMM, format=_GEMM, checkpoint_format=_GEMM)
    if settings.get("backend") == "llm-awq":  # which packs differently, whatever its version
        require(settings, "AWQ", backend=())
    zero_points = settings.flag("zero_point", True)
    return [Rule(AwqScheme(element="int4", group=group_size(settings), zero_points=zero_points))]
