"""Runs the same loads against Selfright and its peers. Start with `python -m bench --help`."""
