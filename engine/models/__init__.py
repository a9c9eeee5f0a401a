"""Runs a model. Start at `backbone.py`, the interface, and `fused_decoder.py`, which implements it."""
