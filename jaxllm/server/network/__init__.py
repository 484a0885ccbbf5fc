"""Listening addresses and TLS, for both transports."""
