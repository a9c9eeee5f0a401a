"""Checks Selfright on a machine with a GPU and no network: `pack.py` makes the kit, and `run.py` runs in it.

The checks themselves are the tests in tests/gpu. This package needs only the standard library and pip.
"""
