"""The GPU or the cores that an engine runs on, and the ranks that share a model."""
