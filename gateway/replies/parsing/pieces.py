"""What a reply is made of. Joining neighbours of one kind gives the same whole however the text arrived."""

import itertools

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


def joined(pieces: list[Piece]) -> list[Piece]:
    """Without empty pieces, and with neighbours of one kind made one."""
    nonempty = [piece for piece in pieces if isinstance(piece, CallStart) or piece.text]
    if len(nonempty) < 2:
        return nonempty
    result: list[Piece] = []
    for _, group in itertools.groupby(nonempty, type):
        run = list(group)
        texts = [piece.text for piece in run if not isinstance(piece, CallStart)]
        result += [msgspec.structs.replace(run[0], text="".join(texts))] if len(texts) > 1 else run
    return result
