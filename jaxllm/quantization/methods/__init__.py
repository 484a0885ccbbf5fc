"""A file for each `quant_method`, which reads the schemes in its config. None needs JAX."""
