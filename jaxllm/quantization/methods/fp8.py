"""The methods `fp8` and `fbgemm_fp8`, and what other methods' FP8 shares with them."""

from typing import Literal

from jaxllm.config.quantization import Fp8Scheme
from jaxllm.config.settings import Settings
from jaxllm.quantization.methods.rules import MAX_BLOCK, Rule, refusal, require

# What `--quantization fp8` gives: the scheme, and how a converted checkpoint's config.json says it.
DEFAULT_SCHEME = Fp8Scheme()
DEFAULT_CONFIG = {"quant_method": "fp8", "activation_scheme": "dynamic"}


def read(settings: Settings) -> list[Rule]:
    require(settings, "FP8", fmt=(None, "e4m3", "float8_e4m3fn"))
    require(settings, "FP8", activation_scheme=(None, "dynamic", "static"))
    require(settings, "FP8", store_dtype=(None, "fp8"))  # mxfp4 is for experts in FP4
    has_blocks = settings.get("weight_block_size")
    block = block_shape(settings, "weight_block_size") if has_blocks else None
    return [Rule(fp8_scheme(settings, block, settings.get("activation_scheme", "dynamic")))]


def read_fbgemm(settings: Settings) -> list[Rule]:
    return [Rule(Fp8Scheme(input_cap=settings.positive("activation_scale_ub", 1200)))]


def fp8_scheme(
    settings: Settings, block: tuple[int, int] | None, activations: Literal["dynamic", "static"]
) -> Fp8Scheme:
    if block and activations == "static":
        raise refusal(settings, "blocks of weights with static activations")
    return Fp8Scheme(block=block, activations=activations)


def block_shape(settings: Settings, key: str) -> tuple[int, int]:
    value = settings.get(key)
    if isinstance(value, str):  # older files have "128x128"
        value = [int(side) if side.isdecimal() else side for side in value[:20].split("x")]
    match value:
        case [int(rows), int(columns)] if 0 < rows <= MAX_BLOCK and 0 < columns <= MAX_BLOCK:
            return rows, columns
    raise settings.invalid(key, "two sizes, such as [128, 128]")
