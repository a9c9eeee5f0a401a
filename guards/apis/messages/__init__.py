"""Anthropic's Messages API: its request bodies, and their translation into chat's fields."""
