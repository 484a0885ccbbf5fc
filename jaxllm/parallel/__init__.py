"""The device mesh, the axes that are sharded over it, and every collective."""
