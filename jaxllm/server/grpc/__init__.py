"""The gRPC transport and protocol."""
