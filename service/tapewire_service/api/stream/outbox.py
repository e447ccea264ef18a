"""A stream's replies, and the tasks that wait to give one."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

from tapewire.errors import Cancelled, Error, ResourceExhausted
from tapewire.wire import frames
from tapewire.wire.replies import Done, Failed, Reply
from tapewire_service.runtime.promise import Signal, detached

_MAX_WAITS = 65_536


class Outbox:
    def __init__(self, send: Callable[[bytes], Awaitable[None]]) -> None:
        self._send = send
        self._replies: deque[Reply] = deque()
        self._signal, self._signalled = Signal(), False
        self._sending = asyncio.Lock()
        self._waits: dict[int, asyncio.Task[None]] = {}
        self._protected: set[int] = set()

    def put(self, reply: Reply) -> None:
        """From any thread. Replies leave in this order, as many to a frame as are ready."""
        self._replies.append(reply)
        if not self._signalled:
            self._signalled = True
            self._signal.set()

    def is_backed_up(self) -> bool:
        return len(self._replies) > 1000

    def fail(self, number: int, error: Error) -> None:
        if error._command is None:
            error._command = number
        self.put(Failed.of(number, error))

    async def flush(self, *more: Reply) -> None:
        """From the event loop. Returns once the socket has taken all that is queued."""
        async with self._sending:
            self._replies += more
            if batch := [self._replies.popleft() for _ in range(len(self._replies))]:
                await self._send(frames.encode_replies(batch))

    async def pump(self) -> None:
        while True:
            await self._signal.wait()
            self._signalled = False
            await self.flush()

    def answer(self, number: int, work: Coroutine[Any, Any, Any], protected: bool = False) -> None:
        """Reply with the outcome of `work`. A `protected` one outlasts `cancel(None)`."""
        if len(self._waits) >= _MAX_WAITS:
            work.close()
            raise ResourceExhausted(f"a session may wait for at most {_MAX_WAITS} things at once")

        async def run() -> None:
            try:
                self.put(Done(number, await work))
            except Exception as error:
                self.fail(number, detached(error))

        def finished(task: asyncio.Task[None]) -> None:
            del self._waits[number]
            self._protected.discard(number)
            if task.cancelled():
                work.close()  # it may never have started
                self.fail(number, Cancelled("the wait was cancelled"))

        self._waits[number] = asyncio.create_task(run())
        self._waits[number].add_done_callback(finished)
        if protected:
            self._protected.add(number)

    def cancel(self, number: int | None) -> None:
        for key in self._waits.keys() - self._protected if number is None else [number]:
            if key in self._waits:
                self._waits[key].cancel()

    def close(self) -> None:
        self._protected.clear()
        self.cancel(None)
