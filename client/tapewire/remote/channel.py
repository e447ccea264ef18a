"""A stream's client end: commands go out without waiting, and replies find who waits for them.

One thread writes and one reads. A caller only appends to a queue, so Ctrl-C cannot leave half a
command behind, and commands that pile up share a frame.
"""

from __future__ import annotations

import contextlib
import itertools
import queue
import threading
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from websockets.sync.client import ClientConnection

from tapewire.errors import Cancelled, Error, SessionLost
from tapewire.lru import Lru
from tapewire.remote import sites
from tapewire.remote.failures import Failure, Failures
from tapewire.remote.sites import Site
from tapewire.wire import commands as c
from tapewire.wire import frames
from tapewire.wire.replies import Ack, Data, Done, Failed, Printed, Reply

_MAX_UNSENT = 8 * 1024 * 1024
_IDLE = 0.1  # seconds after which releases leave by themselves


class _Thread(threading.local):
    window = frames.WINDOW
    """A thread that fills a feed gets more: the calls that use it up may wait for its items."""


thread = _Thread()


class Pending:
    """A reply that has not come yet. `sink` takes a read's bytes; `then` runs on the reader."""

    __slots__ = ("_gate", "done", "failure", "number", "sink", "then", "value")

    def __init__(
        self,
        sink: Callable[[memoryview], None] | None = None,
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
            self._gate.acquire(timeout=_IDLE)


class _Note(NamedTuple):
    """What the client remembers of a command until it can fail no more."""

    stamp: int
    site: Site | None
    nodes: Sequence[Site | None]
    pending: Pending | None


class Channel:
    def __init__(self, socket: ClientConnection) -> None:
        self.released: deque[str] = deque()
        """Handles that nothing refers to. Finalizers append here, and do nothing else."""
        self.bytes_sent = self.bytes_received = 0
        self.lost: str | None = None
        self.lines: Lru[str, Sequence[Site | None]] = Lru(4096)
        """By id, the lines of defs that tapes have recorded, for a failure in a backward pass."""
        self._socket = socket
        self._queue: queue.SimpleQueue[tuple[Any, int, _Note | None] | None] = queue.SimpleQueue()
        self._lock = threading.RLock()
        self._progress = threading.Condition(self._lock)
        self._stamps = itertools.count(1)
        self._spent = self._credited = self._queued = self._written = self._cancelled_at = 0
        self._awaited: dict[int, _Note] = {}
        self._unacknowledged: dict[int, _Note] = {}
        self._acknowledged = -1
        self._messages: Lru[int, str] = Lru(10_000)
        self._failures = Failures()
        for work in (self._write, self._read):
            threading.Thread(target=work, name=f"tapewire{work.__name__}", daemon=True).start()

    def send(
        self,
        command: c.Command,
        pending: Pending | None = None,
        nodes: Sequence[Site | None] = (),
        size: int = 0,
    ) -> None:
        """Waits only if the window is full. `size` is for bulk that takes no credit."""
        cost = frames.cost(command)
        is_chunk = type(command) is c.Chunk
        note = None if is_chunk else _Note(next(self._stamps), sites.here(), nodes, pending)
        size, window = max(size, cost), thread.window
        with self._lock:
            while self.lost is None and (
                (size and self._queued - self._written > _MAX_UNSENT)
                or (cost and not is_chunk and self._spent - self._credited >= window)
            ):
                try:
                    self._progress.wait(_IDLE)
                except KeyboardInterrupt:
                    self.cancel()
                    raise
            if self.lost is not None:
                raise SessionLost(self.lost)
            if self.released:
                self._release()
            self._queue.put((command, size, note))
            self._spent += cost
            self._queued += size

    def _release(self) -> None:
        while count := min(len(self.released), 65_536):
            self._queue.put((c.Release([self.released.popleft() for _ in range(count)]), 0, None))

    def ask(
        self,
        command: c.Command,
        nodes: Sequence[Site | None] = (),
        size: int = 0,
        sink: Callable[[memoryview], None] | None = None,
    ) -> Any:
        """Send, and wait for the reply. Ctrl-C meanwhile cancels the session's pending work."""
        pending = Pending(sink)
        try:
            self.send(command, pending, nodes, size)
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
        self._queue.put((pending, 0, None))  # only the writer knows its number

    def cancel(self) -> None:
        self._cancelled_at = next(self._stamps)
        self._queue.put((c.Cancel(), 0, None))

    def raised(self, failure: Failure) -> Error:
        """The exception for a failure that the user is about to see."""
        return self._failures.raised(failure, next(self._stamps))

    def raise_unraised(self) -> None:
        self._failures.raise_earliest(next(self._stamps))

    def close(self, reason: str) -> None:
        with self._lock:
            if self.lost is None:
                self.lost = reason
                self._queue.put(None)
                self._progress.notify_all()
        self._socket.close()

    def disown(self) -> None:
        """For a forked child, which has the parent's socket but none of its threads."""
        self._lock = threading.RLock()
        self.lost = "this session belongs to the parent process; call tw.connect() in the child"
        self._socket.socket.close()

    def _write(self) -> None:
        number = 0
        try:
            while (batch := self._next_batch(number)) is not None:
                commands, size = batch
                frame = frames.encode_commands(number, commands)
                number += len(commands)
                self.bytes_sent += len(frame)
                self._socket.send(frame)
                if size:
                    with self._lock:
                        self._written += size
                        self._progress.notify_all()
        except Exception as error:
            self.close(f"the connection to the server was lost: {error}")
            while self._next_batch(number) is not None:  # so that their waiters hear of it
                number += 1 << 32
        self._fail_awaited()

    def _next_batch(self, first: int) -> tuple[list[c.Command], int] | None:
        commands: list[c.Command] = []
        total = 0
        while not commands or (total < frames.CHUNK_BYTES and not self._queue.empty()):
            try:
                item = self._queue.get(timeout=_IDLE)
            except queue.Empty:
                with self._lock:
                    self._release()
                continue
            if item is None:
                self._queue.put(None)
                return (commands, total) if commands else None
            command, size, note = item
            number = first + len(commands)
            if type(command) is Pending:
                command = c.Cancel(command.number)
            elif note is not None and note.pending is not None:
                note.pending.number, self._awaited[number] = number, note
            elif note is not None:
                self._unacknowledged[number] = note
            commands.append(command)
            total += size
        return commands, total

    def _read(self) -> None:
        try:
            while True:
                frame = self._socket.recv(decode=False)
                self.bytes_received += len(frame)
                for reply in frames.decode_replies(frame):
                    self._handle(reply)
        except Exception as error:
            self.close(f"the connection to the server was lost: {error}")
        self._fail_awaited()

    def _fail_awaited(self) -> None:
        for number in list(self._awaited):
            if (note := self._awaited.pop(number, None)) and note.pending:
                note.pending.settle(None, Failure(number, SessionLost.__name__, str(self.lost)))

    def _handle(self, reply: Reply) -> None:
        if type(reply) is Data:
            note = self._awaited.get(reply.command)
            if note and note.pending and (sink := note.pending.sink):
                sink(reply.data)
        elif type(reply) is Done:
            if (note := self._awaited.pop(reply.command, None)) and note.pending:
                note.pending.settle(reply.value, None)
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
                self._progress.notify_all()

    def _fail(self, reply: Failed) -> None:
        note = self._awaited.pop(reply.command, None) or self._unacknowledged.get(reply.command)
        stamp, site, nodes, pending = note or _Note(next(self._stamps), None, (), None)
        if reply.cause == reply.command:
            nodes = nodes or self.lines.get(reply.function or "") or ()
            self._messages.put(reply.cause, sites.located(reply.message, site, nodes, reply.node))
        failure = Failure(reply.cause, reply.kind, self._messages.get(reply.cause) or reply.message)
        if pending is not None:
            pending.settle(None, failure)
        elif not (reply.kind == Cancelled.__name__ and stamp < self._cancelled_at):
            self._failures.report(failure, stamp)
