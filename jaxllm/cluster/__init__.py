"""Runs an executor on each host, joined by Ray or by --nnodes, and makes them look like one."""
