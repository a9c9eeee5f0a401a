"""The arithmetic, in a version for each device. `fast_paths.py` chooses among them."""
