"""How a model runs, in words, for the log and for `plan`."""

from jaxllm.config.quantization import Fp8Scheme
from jaxllm.parallel.sharding import Layout


def has_fp8_cores(layout: Layout) -> bool:
    return layout.gpu is not None and layout.gpu.has_fp8


def describe_types(layout: Layout) -> str:
    quantization = layout.model.quantization
    narrow = [f"{quantization.name} weights"] if quantization else []
    narrow += ["an FP8 KV cache"] * layout.model.fp8_cache
    return f"{layout.dtype} with {' and '.join(narrow)}" if narrow else str(layout.dtype)


def describe_back_ends(layout: Layout) -> str:
    if layout.gpu is None:
        return "Every operation: XLA" + ", batch-invariant" * layout.batch_invariant + "."
    extras = ", routing, experts" * bool(layout.model.moe) + ", LoRA" * bool(layout.lora)
    extras += ", the tower's attention" * bool(layout.model.vision)
    extras += " and sampling" * (layout.model.pooler is None)
    if layout.batch_invariant:
        return f"Attention, RoPE, norms, linear layers{extras}: Triton, batch-invariant."
    rope = "" if layout.model.is_encoder else " RoPE with the KV write,"
    usual = f"Attention,{rope} small-batch linear layers{extras}: Triton"
    if layout.gpu.mosaic and not layout.model.is_encoder:
        usual += ". Large steps' prefill attention and gated products, where shapes and types allow"
        usual += ": Pallas Mosaic GPU"
    if not (quantization := layout.model.quantization):
        return f"{usual}. Large-batch linear layers: cuBLAS."
    for name in sorted({scheme.name for scheme in quantization.schemes}):
        is_native = name == Fp8Scheme.name and has_fp8_cores(layout)
        usual += f". {name} weights: Triton, "
        usual += "on FP8 tensor cores" if is_native else "widened in the kernel"
    return f"{usual}. Other large-batch linear layers: cuBLAS."
