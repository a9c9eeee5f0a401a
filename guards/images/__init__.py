"""From attached images to units of work for the vision tower. Start with `attachments.py`."""
