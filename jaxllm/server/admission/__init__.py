"""Which requests a server accepts, and the limits on them until they are answered."""
