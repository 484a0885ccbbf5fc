"""What XLA is told when it compiles a program."""

from typing import Any

import jax

from jaxllm.runtime.compile.native_log import hiding

# A CPU widens 16-bit and FP8 weights to float32 before it multiplies. The default order of
# operations widens those of every layer first, and so holds the model again, at twice the size.
_CPU_OPTIONS = {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}
_GPU_OPTIONS = {
    # Autotuning takes seconds for each shape, and does no better than cuBLAS's own choice.
    "xla_gpu_autotune_level": 0,
    "xla_gpu_enable_triton_gemm": False,
    # Or hosts would wait for each other to share results, though each compiles its own programs.
    "xla_gpu_shard_autotuning": False,
    # It would hand kernels pointers into the middle of arrays, which they take to be aligned.
    "xla_gpu_enable_dynamic_slice_fusion": False,
    # XLA takes 80% of a GPU to be the limit, and beyond it repeats kernels to save a few bytes.
    # It would also give a step's last copy a stream of its own, which costs the host 0.1 ms.
    "xla_disable_hlo_passes": "rematerialization,dynamic-slice-copy-fusion-async-wrapper",
    # With NVLink, XLA would replace NCCL's all-reduce with kernels of its own. Those cannot join a
    # CUDA graph, and each call site of each program keeps scratch memory: gigabytes in all.
    "xla_gpu_experimental_use_collective_kernels": "",
}
# XLA's own list lacks the collectives, and would cut a step into two graphs a layer.
_IN_CUDA_GRAPHS = "COLLECTIVES,CONDITIONAL,CUBLAS,CUBLASLT,CUSTOM_CALL,FUSION"
# Kernels that share no buffer then run side by side in a CUDA graph, and not in a chain.
CONCURRENT_KERNELS = {"xla_gpu_command_buffer_scheduling_mode": "CONCURRENT"}
# XLA logs this error for each program whose arguments pass its 80%, though nothing is wrong. JAX
# can lift that limit only while it holds the GIL, and programs would then compile one at a time.
_FALSE_ERROR = "The byte size of input/output arguments"


def xla_options(on_gpu: bool, cuda_graphs: bool = True) -> dict[str, Any]:
    if not on_gpu:
        return dict(_CPU_OPTIONS)
    return _GPU_OPTIONS | {"xla_gpu_enable_command_buffer": _IN_CUDA_GRAPHS if cuda_graphs else ""}


def compile_program(lowered: jax.stages.Lowered, options: dict[str, Any]) -> jax.stages.Compiled:
    """Compile with `xla_options`. Several threads may do so at once."""
    if options.keys().isdisjoint(_GPU_OPTIONS):
        return lowered.compile(options)
    with hiding(_FALSE_ERROR):
        return lowered.compile(options)
