"""What a reply is made of. Joining neighbours of one kind gives the same whole however the text arrived."""

import msgspec


class Content(msgspec.Struct, frozen=True):
    text: str


class Reasoning(msgspec.Struct, frozen=True):
    text: str


class CallStart(msgspec.Struct, frozen=True):
    index: int
    name: str


class CallArguments(msgspec.Struct, frozen=True):
    index: int
    text: str


Piece = Content | Reasoning | CallStart | CallArguments
