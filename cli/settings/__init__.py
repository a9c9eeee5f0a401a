"""From flags, variables and config files to `Settings`. Start with `sources.py`."""
