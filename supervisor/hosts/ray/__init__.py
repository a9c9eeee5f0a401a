"""Replicas on a Ray cluster. Start with `host.py`."""
