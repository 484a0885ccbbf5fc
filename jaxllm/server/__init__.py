"""The server: one service, with HTTP and gRPC protocols on top of it."""
