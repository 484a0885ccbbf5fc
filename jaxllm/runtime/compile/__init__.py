"""Traces, compiles, caches and calls the step's programs."""
