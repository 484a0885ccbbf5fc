"""One step: the functions that run on the devices, and the host's preparation of their inputs."""
