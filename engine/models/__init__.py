"""Runs a model. Start at `backbone.py`, the interface, which `fused_decoder.py` and `general/` implement."""
