"""Works out what fits on the devices, with no weights loaded."""
