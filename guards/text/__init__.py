"""From messages to token ids. Start with `chat.py`."""
