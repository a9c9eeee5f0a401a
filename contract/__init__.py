"""What the parts agree on: settings, limits, jobs, messages and error codes."""
