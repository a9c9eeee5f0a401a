"""The supervisor's decisions, with no I/O. Start with `policy.py`."""
