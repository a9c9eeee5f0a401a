"""Splits a reply's text into thinking, answer and tool calls."""
