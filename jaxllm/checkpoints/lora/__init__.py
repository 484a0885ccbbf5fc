"""Reads PEFT adapters into rows of the LoRA pool."""
