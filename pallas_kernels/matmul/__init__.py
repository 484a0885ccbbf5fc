"""Triton products, and the parts that `linear`, `packed` and `moe` share."""
