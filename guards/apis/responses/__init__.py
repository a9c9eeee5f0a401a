"""Translates a request of the Responses API into a chat request. Begin with `request.py`."""
