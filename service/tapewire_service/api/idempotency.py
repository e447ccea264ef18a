"""Replies by `Idempotency-Key`, so that a POST which is sent again does not run again."""

from __future__ import annotations

import asyncio
import hashlib
import weakref
from collections import OrderedDict
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, field
from functools import partial

from fastapi import Request, Response

from tapewire.errors import Conflict
from tapewire_service.api.bodies import Streamed

_MAX_ENTRIES, _MAX_BYTES, _MAX_REPLY = 65_536, 256 * 1024 * 1024, 64 * 1024 * 1024


@dataclass
class _Entry:
    fingerprint: bytes
    status: int = 0
    body: bytes | None = None  # None once it has been dropped to save memory
    done: asyncio.Event = field(default_factory=asyncio.Event)
    sending: Callable[[], Streamed | None] = lambda: None  # a weak reference


class Replies:
    """Old bodies go first, then old keys. A key without its body still stops a second run."""

    def __init__(self) -> None:
        self._entries: OrderedDict[tuple[str, str], _Entry] = OrderedDict()
        self._with_bodies: OrderedDict[tuple[str, str], _Entry] = OrderedDict()
        self._bytes = 0

    async def once(
        self, request: Request, body: bytes, run: Callable[[], Awaitable[Response | None]]
    ) -> Response | None:
        """`run` returns None if its client left and nothing was done."""
        key = (request.scope["path"], request.headers["idempotency-key"])
        fingerprint = hashlib.sha256(request.scope["query_string"] + b"\n" + body).digest()
        while (first := self._entries.get(key)) is not None:
            if first.fingerprint != fingerprint:
                raise Conflict("this Idempotency-Key was used for a different request")
            await first.done.wait()
            if first.body is None and (reply := first.sending()) and reply.undoings:
                reply.undo()  # its client has given up on it, though the cut is not yet known here
                continue
            if first.status and first.body is None:
                raise Conflict("this request has been done, but its reply is no longer kept")
            if first.status:
                return Response(first.body, first.status, media_type="application/json")

        entry = self._entries[key] = _Entry(fingerprint)
        try:
            response = await run()
            if response is not None:
                entry.status = response.status_code
                if isinstance(response, Streamed) and response.undoings:  # then it may run again
                    response.undoings.append(partial(self._forget, key, entry))
                    entry.sending = weakref.ref(response)
                entry.body, response = await _body_of(response)
            return response
        finally:
            entry.done.set()
            self._file(key, entry)

    def _forget(self, key: tuple[str, str], entry: _Entry) -> None:
        entry.status = 0
        if self._entries.get(key) is entry:
            del self._entries[key]

    def _file(self, key: tuple[str, str], entry: _Entry) -> None:
        if not entry.status:
            self._forget(key, entry)
        elif entry.body is not None:
            self._with_bodies[key] = entry
            self._bytes += len(entry.body)
        while self._bytes > _MAX_BYTES or len(self._with_bodies) > _MAX_ENTRIES:
            _, oldest = self._with_bodies.popitem(last=False)
            self._bytes -= len(oldest.body or b"")
            oldest.body = None
        while len(self._entries) > _MAX_ENTRIES:
            self._entries.popitem(last=False)


async def _body_of(response: Response) -> tuple[bytes | None, Response]:
    """The body if it is small enough to keep, and a response that has still to send all of it."""
    if not isinstance(response, Streamed):
        return bytes(response.body), response
    rest, start = aiter(response.body_iterator), bytearray()
    try:
        async for part in rest:
            start += part.encode() if isinstance(part, str) else part
            if len(start) > _MAX_REPLY:
                break
        else:
            response.undoings.clear()
            return (body := bytes(start)), Response(body, media_type=response.media_type)
    except BaseException:
        response.undo()
        raise

    async def parts() -> AsyncIterator[str | bytes | memoryview]:
        yield memoryview(start)
        async for part in rest:
            yield part

    response.body_iterator = parts()
    return None, response
