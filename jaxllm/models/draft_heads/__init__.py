"""Draft heads: how their configs are read, with no JAX, and the modules that run them."""
