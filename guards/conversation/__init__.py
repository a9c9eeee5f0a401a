"""From a request's messages to a prompt's text, with nothing that the caller wrote left out."""

from .renderer import Renderer
from .turns import read_turns

__all__ = ["Renderer", "read_turns"]
