"""Which tokens each step computes, and in which pages of the KV cache. Start with `scheduler.py`."""
