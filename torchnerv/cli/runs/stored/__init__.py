"""A run's task and data, rebuilt from its checkpoint for `evaluate`, `predict` and `export`."""
