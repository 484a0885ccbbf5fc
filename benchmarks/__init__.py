"""Measures jaxllm and its kernels. `scripts/bench` runs its public API beside vLLM's."""
