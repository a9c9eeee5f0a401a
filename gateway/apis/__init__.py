"""OpenAI's wire formats: a reply's deltas as chunks, or as one body."""

from .chat import ChatWire
from .completions import CompletionWire
from .openai import Wire

__all__ = ["ChatWire", "CompletionWire", "Wire"]
