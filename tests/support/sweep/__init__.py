"""Tries transformers' decoder architectures on the general backbone. Start at `trial.py`."""
