"""The layout of the LoRA pool, and the parts of kernels that read it.

It is apart from `lora`, which calls `linear`, because the linear kernel uses it too.
"""
