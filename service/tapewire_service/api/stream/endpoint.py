"""The stream's endpoint: one session, whose commands are handled on arrival and never block."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

from fastapi import APIRouter, WebSocket

from tapewire.errors import Error, InvalidValue, quote
from tapewire.wire import commands as c
from tapewire.wire import frames, websocket
from tapewire.wire.replies import Ack, Done, Welcome
from tapewire_service.api.routing import Server
from tapewire_service.api.stream.feeds import FeedCommands
from tapewire_service.api.stream.lane import LaneCommands
from tapewire_service.api.stream.link import Link
from tapewire_service.api.stream.outbox import Outbox
from tapewire_service.api.stream.tensors import TensorCommands
from tapewire_service.runtime.lane import Job
from tapewire_service.runtime.promise import detached
from tapewire_service.runtime.state import Runtime

router = APIRouter()


class _Stream:
    def __init__(self, runtime: Runtime, outbox: Outbox) -> None:
        self._runtime, self._outbox = runtime, outbox
        self._session = session = runtime.open_session(None)
        self._feeds = FeedCommands(runtime, session, outbox)
        self._handlers: dict[type, Callable[[int, Any], None]] = {
            **self._feeds.handlers,
            **TensorCommands(runtime, session, outbox).handlers,
            **LaneCommands(runtime, session, outbox, self._feeds).handlers,
            c.Cancel: self._cancel,
            c.List: self._list,
        }
        self._next = 0  # the number of the next command
        self._credit = self._marked = 0  # the cost of all commands, and of those with an Ack due
        self._queued = self._finished = 0  # the same without uploads, which skip the lane
        outbox.put(Welcome(session.id, [*runtime.devices]))

    def receive(self, frame: memoryview) -> None:
        """Raises only if the peer has broken the protocol."""
        self._outbox.is_flush_due = True  # by the link
        first, commands = frames.decode_commands(frame)
        if first != self._next:
            raise InvalidValue(f"expected command {self._next}, not {first}")
        self._next += len(commands)
        for number, command in enumerate(commands, first):
            try:
                self._handlers[type(command)](number, command)
            except Exception as error:
                self._outbox.fail(number, detached(error))
            if cost := frames.cost(command):
                self._charge(number, command, cost)

    def _charge(self, number: int, command: c.Command, cost: int) -> None:
        self._credit += cost
        if type(command) is not c.Chunk:
            self._queued += cost
            if self._queued - self._finished > 4 * frames.WINDOW:
                raise InvalidValue("the client has overrun its window")
        if self._credit - self._marked >= frames.WINDOW // 8:
            self._marked, queued, ack = self._credit, self._queued, Ack(number, self._credit)

            def acknowledge() -> tuple[()]:
                self._finished = queued
                self._outbox.put(ack)
                return ()

            if self._session.lane.is_idle():
                acknowledge()
            else:
                self._session.lane.submit(Job(acknowledge))

    def _cancel(self, number: int, command: c.Cancel) -> None:
        if command.command is None:
            self._session.lane.cancel()
        else:
            self._feeds.undo_dequeue(command.command)
        self._outbox.cancel(command.command)

    def _list(self, number: int, command: c.List) -> None:
        runtime = self._runtime
        kinds: dict[str, Callable[[], list[str]]] = {
            "functions": lambda: [x.definition.id for x in runtime.functions.all()],
            "variables": lambda: [*runtime.variables.all()],
            "feeds": lambda: [feed.name for feed in runtime.feeds.all()],
        }
        if command.kind not in kinds:
            raise InvalidValue(f"cannot list {quote(command.kind)}; the kinds are {[*kinds]}")
        self._outbox.put(Done(number, kinds[command.kind]()))

    def close(self) -> None:
        self._outbox.close()
        self._feeds.close()
        self._runtime.close_session(self._session)
        self._handlers.clear()  # they refer back here, and hold half-finished uploads


@router.websocket("/v1/stream")
async def stream(socket: WebSocket, runtime: Server) -> None:
    await socket.accept(
        frames.PROTOCOL if frames.PROTOCOL in socket.scope["subprotocols"] else None
    )

    link = Link(socket.scope)
    with contextlib.ExitStack() as stack:
        try:
            if frames.PROTOCOL not in socket.scope["subprotocols"]:
                raise InvalidValue(f"this server speaks the subprotocol {frames.PROTOCOL}")
            outbox = Outbox(link)
            connection = stack.enter_context(contextlib.closing(_Stream(runtime, outbox)))
            link.on_message, link.on_quiet = connection.receive, outbox.flush
        except Error as error:
            link.close(websocket.PROTOCOL_ERROR, str(error))
        while (await socket.receive())["type"] != "websocket.disconnect":
            pass
