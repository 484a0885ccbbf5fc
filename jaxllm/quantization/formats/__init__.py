"""A file for each weight format. Its `_config` file reads config.json, and needs no JAX."""
