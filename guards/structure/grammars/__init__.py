"""Writes the llguidance grammar of a reply, in the model's own format."""

from .arguments import is_enforced_fully
from .reply import Calls, reply_grammar

__all__ = ["Calls", "is_enforced_fully", "reply_grammar"]
