"""Splits a reply into thinking, answer and tool calls while it is being written."""

from .pieces import CallArguments, CallStart, Content, Piece, Reasoning, joined
from .reply import ReplyParser

__all__ = ["CallArguments", "CallStart", "Content", "Piece", "Reasoning", "ReplyParser", "joined"]
