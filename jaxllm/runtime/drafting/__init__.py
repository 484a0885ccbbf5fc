"""Runs a draft head: drafting, verifying and accepting, with no trip to the host."""
