"""Chooses devices, and measures and manages their memory."""
