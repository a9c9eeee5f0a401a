"""What a request needs before it reaches an engine: a slot, memory, a guard worker and its images."""
