"""Embeddings. A job is computed like any prompt, and its hidden states are pooled instead of sampled."""
