"""OpenAI's wire formats: a reply's deltas as chunks, or as one body."""

from .base import Wire
from .chat import ChatWire
from .completions import CompletionWire

__all__ = ["ChatWire", "CompletionWire", "Wire"]
