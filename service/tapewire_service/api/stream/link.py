"""A stream's socket. The application does the handshake, and then takes the transport over.

A message is then handled in the buffer that it was read into, with no task to wake.
"""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable
from typing import Any, cast

from starlette.types import Scope
from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol

from tapewire.errors import Error
from tapewire.wire import frames, websocket

_EXTENSION = "tapewire.transport"
_TURN = 0.002  # seconds of one client's messages, after which the others get a turn
_LINGER = 1.0  # seconds for a client to read why its stream was closed


class Handshake(WebSocketsSansIOProtocol):
    """uvicorn's protocol, with the transport in the scope."""

    async def run_asgi(self) -> None:
        cast("dict[str, Any]", self.scope["extensions"])[_EXTENSION] = self.transport
        await super().run_asgi()


class Link(asyncio.BufferedProtocol):
    def __init__(self, scope: Scope) -> None:
        self.on_message: Callable[[memoryview], None] = lambda message: None
        """Raises if the peer has broken the protocol. It must not keep the message."""
        self.on_quiet: Callable[[], None] = lambda: None
        """Comes after a batch of messages, and when writing may go on."""
        self.writable = asyncio.Event()
        self.writable.set()
        self._transport: asyncio.Transport = scope["extensions"][_EXTENSION]
        self._parser = websocket.Parser(frames.MAX_FRAME_BYTES)
        self._loop, self._busy, self._is_open = asyncio.get_running_loop(), 0.0, True
        self._offered = 0
        self._uvicorn = self._transport.get_protocol()
        self._transport.pause_reading()  # uvloop chooses how to read when it starts to
        self._transport.set_protocol(self)
        self._transport.resume_reading()

    def send(self, message: bytes, rest: bytes | memoryview = b"") -> None:
        """`rest` is not copied, and must not change."""
        if self._is_open and not self._transport.is_closing():
            head = websocket.header(websocket.BINARY, len(message) + len(rest), from_client=False)
            if rest:
                self._transport.writelines((head + message, rest))
            else:
                self._transport.write(head + message)

    def close(self, code: int, reason: str = "") -> None:
        if self._is_open and not self._transport.is_closing():
            self._is_open, self._parser = False, websocket.Parser(0)
            self._transport.write(websocket.closing(code, reason, from_client=False))
            self._loop.call_later(_LINGER, self._transport.abort)
            if code == websocket.NORMAL:
                self._transport.close()
            else:  # closing with its bytes unread would reset the connection
                self._transport.write_eof()

    def get_buffer(self, sizehint: int) -> memoryview:
        space = self._parser.space()
        self._offered = len(space)
        return space

    def buffer_updated(self, nbytes: int) -> None:
        began = time.monotonic()
        try:
            for opcode, payload in self._parser.messages(nbytes) if self._is_open else ():
                if opcode == websocket.BINARY:
                    self.on_message(payload)
                elif opcode == websocket.PING and self.writable.is_set():
                    self._transport.write(websocket.control(websocket.PONG, bytes(payload), False))
                elif opcode == websocket.CLOSE:
                    self.close(websocket.NORMAL)
                    break
        except Error as error:
            self.on_quiet()
            self.close(websocket.PROTOCOL_ERROR, str(error))
        if nbytes < self._offered:
            self.on_quiet()
        else:  # more is coming, and the replies may share a frame
            self._loop.call_soon(self.on_quiet)
        self._busy += time.monotonic() - began
        if self._busy > _TURN and not self._transport.is_closing():
            self._busy = 0
            self._transport.pause_reading()
            self._loop.call_soon(self._read_again)

    def _read_again(self) -> None:
        if not self._transport.is_closing():
            self._transport.resume_reading()

    def pause_writing(self) -> None:
        self.writable.clear()

    def resume_writing(self) -> None:
        self.writable.set()
        self._loop.call_soon(self.on_quiet)

    def connection_lost(self, exc: Exception | None) -> None:
        self._is_open = False
        self._uvicorn.connection_lost(exc)  # which tells the application
