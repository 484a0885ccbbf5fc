"""The host's side of the output heads: the interface, and one file for each kind of result."""
