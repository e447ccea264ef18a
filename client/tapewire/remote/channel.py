"""A stream's client end: commands go out without waiting, and replies find who waits for them.

A caller encodes its command and hands it to the sender. One thread reads.
"""

from __future__ import annotations

import contextlib
import itertools
import socket
import threading
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from tapewire.errors import Cancelled, Error, SessionLost
from tapewire.lru import Lru
from tapewire.remote import sites
from tapewire.remote.failures import Failure, Failures
from tapewire.remote.sender import IDLE, Sender
from tapewire.remote.sites import Site
from tapewire.wire import commands as c
from tapewire.wire import frames, websocket
from tapewire.wire.replies import Ack, Data, Done, Failed, Printed, Reply

_MAX_UNSENT = 8 * 1024 * 1024
_PEEK = 256  # bytes, which show whether another chunk follows
_CLOSING = 1.0  # seconds that the server has to end the connection


class _Thread(threading.local):
    window = frames.WINDOW
    """A thread that fills a feed gets more: the calls that use it up may wait for its items."""


thread = _Thread()
Sink = Callable[[int], memoryview]
"""Says where so many more bytes go."""


class Pending:
    """A reply that has not come yet. `sink` places a read's bytes; `then` runs on the reader."""

    __slots__ = ("_gate", "done", "failure", "number", "sink", "then", "value")

    def __init__(
        self,
        sink: Sink | None = None,
        then: Callable[[Pending], None] | None = None,
    ) -> None:
        self.sink, self.then = sink, then
        self.number, self.done = -1, False
        self.value: Any = None
        self.failure: Failure | None = None
        self._gate = threading.Lock()
        self._gate.acquire()

    def settle(self, value: Any, failure: Failure | None) -> None:
        self.value, self.failure, self.done, self.sink = value, failure, True, None
        self._gate.release()
        then, self.then = self.then, None
        if then is not None:
            then(self)

    def wait(self) -> None:
        while not self.done:  # a signal that another thread took would not end an endless wait
            self._gate.acquire(timeout=IDLE)


_Note = tuple[int, Site | None, Sequence[Site | None], Pending | None]
"""A command's stamp, line, def's lines and waiter, which are kept until it can fail no more."""


class Channel:
    def __init__(self, link: socket.socket) -> None:
        self.released: deque[str] = deque()
        """Handles that nothing refers to. Finalizers append here, and do nothing else."""
        self.bytes_received = 0
        self.lost: str | None = None
        self.lines: Lru[str, Sequence[Site | None]] = Lru(4096)
        """By id, the lines of defs that tapes have recorded, for a failure in a backward pass."""
        self._socket = link
        self._lock = threading.RLock()
        self._held: list[Pending] = []
        self._sender = Sender(link, self._lock, self._progress)
        self._stamps = itertools.count(1)
        self._spent = self._credited = self._cancelled_at = 0
        self._awaited: dict[int, _Note] = {}
        self._unacknowledged: dict[int, _Note] = {}
        self._acknowledged = -1
        self._messages: Lru[int, str] = Lru(10_000)
        self._failures = Failures()
        self._writer = threading.Thread(target=self._write, name="tapewire-write", daemon=True)
        self._reader = threading.Thread(target=self._read, name="tapewire-read", daemon=True)
        self._writer.start()
        self._reader.start()

    @property
    def bytes_sent(self) -> int:
        return self._sender.bytes_sent

    def send(
        self, command: c.Command, pending: Pending | None = None, nodes: Sequence[Site | None] = ()
    ) -> None:
        """Copies the command's data. Waits only if the window, or the queue, is full."""
        data, cost, sender = frames.encode(command), frames.cost(command), self._sender
        size, is_chunk = len(data), type(command) is c.Chunk
        note = None if is_chunk else (next(self._stamps), sites.here(), nodes, pending)
        is_bulk = cost or is_chunk or type(command) is c.Enqueue
        while True:
            with self._lock:
                if self.lost is not None:
                    raise SessionLost(self.lost)
                if not (is_bulk and sender.queued_bytes > _MAX_UNSENT) and not (
                    cost and not is_chunk and self._spent - self._credited >= thread.window
                ):
                    if self.released:
                        self._release()
                    number = sender.first + len(sender.queue)
                    if note and pending is not None:  # no call may come from here to the append
                        pending.number, self._awaited[number] = number, note
                    elif note:
                        self._unacknowledged[number] = note
                    self._spent += cost
                    sender.queued_bytes += size
                    sender.queue.append(data)
                    sender.push(pending is not None)
                    return
                self._held.append(turn := Pending())  # Ctrl-C can break a Condition's lock
            try:
                turn.wait()
            except KeyboardInterrupt:
                self.cancel()
                raise

    def _progress(self) -> None:
        """With the lock: senders that were held back try again."""
        while self._held:
            self._held.pop().settle(None, None)

    def _queue(self, command: c.Release | c.Cancel) -> None:
        data = frames.encode(command)
        size = len(data)
        self._sender.queued_bytes += size
        self._sender.queue.append(data)

    def _release(self) -> None:
        released = self.released
        names: list[str] = []
        while released and self.lost is None:
            names.append(released.popleft())
            if not released or len(names) == 65_536:
                self._queue(c.Release(names))
                names = []

    def _cancel(self, number: int | None) -> None:
        with self._lock:
            if self.lost is None:
                self._queue(c.Cancel(number))
                self._sender.push(is_awaited=True)

    def ask(
        self,
        command: c.Command,
        nodes: Sequence[Site | None] = (),
        sink: Sink | None = None,
    ) -> Any:
        """Send, and wait for the reply. Ctrl-C meanwhile cancels the session's pending work."""
        pending = Pending(sink)
        try:
            self.send(command, pending, nodes)
            return self.result(pending)
        except KeyboardInterrupt:
            self.abandon(pending)
            self.cancel()
            raise

    def result(self, pending: Pending) -> Any:
        pending.wait()
        if pending.failure is not None:
            raise self.raised(pending.failure)
        return pending.value

    def abandon(self, pending: Pending) -> None:
        pending.sink = None
        if pending.number >= 0:
            self._cancel(pending.number)

    def cancel(self) -> None:
        self._cancelled_at = next(self._stamps)
        self._cancel(None)

    def raised(self, failure: Failure) -> Error:
        """The exception for a failure that the user is about to see."""
        return self._failures.raised(failure, next(self._stamps))

    def raise_unraised(self) -> None:
        self._failures.raise_earliest(next(self._stamps))

    def _lose(self, reason: str) -> None:
        with self._lock:
            if self.lost is None:
                self.lost = reason
                self._sender.control(websocket.closing(websocket.NORMAL, "", True), is_last=True)
                self._progress()

    def _hang_up(self) -> None:
        """Wakes both threads."""
        with contextlib.suppress(OSError):
            socket.socket.shutdown(self._socket, socket.SHUT_RDWR)

    def close(self, reason: str) -> None:
        self._lose(reason)
        if self._reader.is_alive() and self._reader is not threading.current_thread():
            self._reader.join(_CLOSING)
            self._hang_up()
            self._reader.join(_CLOSING)

    def disown(self) -> None:
        """For a forked child, which has the parent's socket but none of its threads."""
        self._lock = threading.RLock()
        self.lost = "this session belongs to the parent process; call tw.connect() in the child"
        self._socket.close()

    def _write(self) -> None:
        try:
            self._sender.work(when_idle=self._release)
        except OSError as error:
            self._lose(f"the connection to the server was lost: {error}")
            self._hang_up()

    def _receive(self) -> str:
        """Returns why the stream ended."""
        parser = websocket.Parser(frames.MAX_FRAME_BYTES)
        limit = None
        while count := self._socket.recv_into(parser.space()[:limit]):
            self.bytes_received += count
            for opcode, payload in parser.messages(count):
                if opcode == websocket.BINARY:
                    for reply in frames.decode_replies(payload):
                        self._handle(reply)
                elif opcode == websocket.PING:
                    with self._lock:
                        self._sender.control(
                            websocket.control(websocket.PONG, bytes(payload), True)
                        )
                elif opcode == websocket.CLOSE:
                    return bytes(payload[2:]).decode(errors="replace") or "the server closed it"
            limit = _PEEK if self._read_in_place(parser) else None
        return "the other end has gone"

    def _sink(self, number: int) -> Sink | None:
        note = self._awaited.get(number)
        return note[3].sink if note and note[3] else None

    def _read_in_place(self, parser: websocket.Parser) -> bool:
        """If a chunk of a tensor has begun to arrive, read the rest straight into its array."""
        start, missing = parser.arriving()
        if not (found := frames.data_in(start, missing)) or not (sink := self._sink(found[0])):
            return False
        room = sink(len(found[1]) + missing)
        room[: len(found[1])], room = found[1], room[len(found[1]) :]
        while room and (count := self._socket.recv_into(room)):
            room = room[count:]
        self.bytes_received += missing - len(room)
        parser.skip()
        return True

    def _read(self) -> None:
        try:
            cause = self._receive()
        except Exception as error:
            cause = str(error)
        self._lose(f"the connection to the server was lost: {cause}")
        for number in list(self._awaited):
            if pending := self._awaited.pop(number)[3]:
                pending.settle(None, Failure(number, SessionLost.__name__, str(self.lost)))
        self._hang_up()
        self._writer.join()
        self._socket.close()

    def _handle(self, reply: Reply) -> None:
        if type(reply) is Data:
            if sink := self._sink(reply.command):
                sink(len(reply.data))[:] = reply.data
        elif type(reply) is Done:
            if (note := self._awaited.pop(reply.command, None)) and (pending := note[3]):
                pending.settle(reply.value, None)
        elif type(reply) is Failed:
            self._fail(reply)
        elif type(reply) is Printed:
            with contextlib.suppress(OSError, ValueError):  # the session outlives a closed stdout
                print(reply.text, end="", flush=True)
        elif type(reply) is Ack:
            for number in range(self._acknowledged + 1, reply.command + 1):
                self._unacknowledged.pop(number, None)
            with self._lock:
                self._acknowledged, self._credited = reply.command, reply.credit
                self._progress()

    def _fail(self, reply: Failed) -> None:
        note = self._awaited.pop(reply.command, None) or self._unacknowledged.get(reply.command)
        stamp, site, nodes, pending = note or (next(self._stamps), None, (), None)
        if reply.cause == reply.command:
            nodes = nodes or self.lines.get(reply.function or "") or ()
            self._messages.put(reply.cause, sites.located(reply.message, site, nodes, reply.node))
        failure = Failure(reply.cause, reply.kind, self._messages.get(reply.cause) or reply.message)
        if pending is not None:
            pending.settle(None, failure)
        elif not (reply.kind == Cancelled.__name__ and stamp < self._cancelled_at):
            self._failures.report(failure, stamp)
