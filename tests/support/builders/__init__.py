"""Builds the test checkpoints. A change to any file here gives them a new cache folder."""
