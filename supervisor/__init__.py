"""Watches the engines, restarts them after faults, replays their requests, and isolates poison requests."""
