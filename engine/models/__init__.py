"""The language model, its vision tower and their weights. Start with `model.py`."""
