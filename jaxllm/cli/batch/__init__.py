"""Runs the batches of `generate` and `run-batch`, and prints or stores their answers."""
