"""The backbone for any other decoder: transformers' own modules. Start at `decoder.py`."""
