"""From an HTTP request to checked jobs. Start with `intake.py`."""
