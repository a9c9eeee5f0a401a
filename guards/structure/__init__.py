"""Structured output and tool calls: from a request's fields to a grammar, and the last check of a reply."""

from .guard import Structure, StructureGuard

__all__ = ["Structure", "StructureGuard"]
