"""The launcher's program. Unlike the gateway, it imports torch. Start with `main.py`."""
