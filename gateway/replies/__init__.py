"""From tokens to deltas of text, reasoning and tool calls. Start with `reply.py`."""
