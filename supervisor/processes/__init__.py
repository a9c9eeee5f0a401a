"""Starts child processes, watches them and ends them. Start with `launcher.py`."""
