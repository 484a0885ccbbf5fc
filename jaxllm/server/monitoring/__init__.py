"""Metrics, logs and the engine's watchdog."""
