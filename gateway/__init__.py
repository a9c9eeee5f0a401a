"""The HTTP server. Start with `handlers.py`, which follows one request from end to end."""
