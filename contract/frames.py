"""Typed msgpack frames over a socket: a length, then one message. Nothing in them is pickled.

A large check's body and images follow it as raw frames, since copying 128 MiB would stall the gateway.
"""

import asyncio
import selectors
import socket
import struct
from collections.abc import Callable
from typing import Any

import msgspec

from .checks import Check
from .sharing import pack, unpack, wire_type

_LENGTH = struct.Struct("<Q")
_MAX_INLINE_BYTES = 2**16
_ENCODER = msgspec.msgpack.Encoder()


def encode_frame(message: object) -> bytearray:
    frame = bytearray(_LENGTH.size)
    _ENCODER.encode_into(pack(message), frame, _LENGTH.size)
    _LENGTH.pack_into(frame, 0, len(frame) - _LENGTH.size)
    return frame


def _parts_of(message: object) -> list[bytes | bytearray]:
    if not isinstance(message, Check) or (message.body and message.num_bytes <= _MAX_INLINE_BYTES):
        return [encode_frame(message)]
    emptied = msgspec.structs.replace(message, body=b"", fetched=dict.fromkeys(message.fetched, b""))
    parts: list[bytes | bytearray] = [encode_frame(emptied)]
    for data in (message.body, *message.fetched.values()):
        parts += [_LENGTH.pack(len(data)), data]
    return parts


class Channel:
    """A child's blocking end. Raises EOFError or ConnectionError once the other end has gone."""

    def __init__(self, sock: socket.socket, incoming: Any) -> None:
        self.socket = sock
        self._decoder = msgspec.msgpack.Decoder(wire_type(incoming))
        self._selector = selectors.PollSelector()
        self._selector.register(sock, selectors.EVENT_READ)

    def send(self, message: object) -> None:
        for part in _parts_of(message):
            self.socket.sendall(part)

    def poll(self, timeout_s: float) -> bool:
        return bool(self._selector.select(timeout_s))

    def receive(self) -> Any:
        message = unpack(self._decoder.decode(self._read_frame()))
        if not isinstance(message, Check) or message.body:
            return message
        body = bytes(self._read_frame())
        fetched = {url: bytes(self._read_frame()) for url in message.fetched}
        return msgspec.structs.replace(message, body=body, fetched=fetched)

    def _read_frame(self) -> bytearray:
        (length,) = _LENGTH.unpack(self._read(_LENGTH.size))
        return self._read(length)

    def _read(self, length: int) -> bytearray:
        buffer = bytearray(length)
        rest = memoryview(buffer)
        while rest:
            count = self.socket.recv_into(rest)
            if count == 0:
                raise EOFError
            rest = rest[count:]
        return buffer


class AsyncChannel:
    """The gateway's end. `receive` raises EOFError once the other end has gone; `send` never raises."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, incoming: Any) -> None:
        self._reader = reader
        self._writer = writer
        self._length: int | None = None  # of the frame being read, so that a cancelled read can go on
        self._decoder = msgspec.msgpack.Decoder(wire_type(incoming))

    @classmethod
    async def open(cls, sock: socket.socket, incoming: Any) -> "AsyncChannel":
        reader, writer = await asyncio.open_unix_connection(sock=sock, limit=2**20)
        return cls(reader, writer, incoming)

    @property
    def is_at_end(self) -> bool:
        return self._reader.at_eof()

    def send(self, message: object) -> None:
        # Admission bounds what is ever buffered here, and a peer that stops reading is killed.
        if not self._writer.is_closing():
            # Empty parts are left out: asyncio's writelines can loop for ever if the last one is empty.
            self._writer.writelines([part for part in _parts_of(message) if part])

    async def receive(self, on_size: Callable[[int], None] = lambda num_bytes: None) -> Any:
        """`on_size` hears of the frame's size before the frame is read, and may raise to refuse it."""
        try:
            if self._length is None:
                (self._length,) = _LENGTH.unpack(await self._reader.readexactly(_LENGTH.size))
            on_size(self._length)
            frame, self._length = await self._reader.readexactly(self._length), None
            return unpack(self._decoder.decode(frame))
        except (OSError, msgspec.DecodeError) as error:
            raise EOFError from error

    def close(self) -> None:
        self._writer.transport.abort()
