"""Reads and writes converted checkpoints."""
