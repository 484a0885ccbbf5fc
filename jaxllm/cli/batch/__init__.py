"""Runs the prompts of `generate` as a batch, and prints or stores their answers."""
