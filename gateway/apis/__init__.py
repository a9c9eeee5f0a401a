"""OpenAI's wire formats: a reply's deltas as chunks, or as one body."""

from .chat import ChatEncoder
from .completions import CompletionEncoder
from .openai import Encoder

__all__ = ["ChatEncoder", "CompletionEncoder", "Encoder"]
