"""The arithmetic, in a version for each device. `choice.py` picks the version that runs."""
