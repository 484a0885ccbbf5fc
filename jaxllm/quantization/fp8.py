from jaxllm.quantization.registry import quantize as quantize
