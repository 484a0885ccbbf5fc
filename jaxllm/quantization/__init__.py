"""Weight formats: the interface, the formats, and which module takes which."""
