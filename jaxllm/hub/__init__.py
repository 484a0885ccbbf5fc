"""Finds and fetches the files of models and adapters."""
