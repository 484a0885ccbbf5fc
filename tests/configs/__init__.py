"""Settings of public checkpoints, for tests that need a model's real sizes but not its weights."""
