"""Everything that one server holds."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from tapewire.errors import NotFound, Unavailable, quote
from tapewire_service.devices.base import Device
from tapewire_service.runtime.feeds import Feeds
from tapewire_service.runtime.functions import Registry
from tapewire_service.runtime.memory import Meter
from tapewire_service.runtime.session import Session
from tapewire_service.runtime.variables import Variables


class Runtime:
    """Sessions are opened and closed on the event loop."""

    def __init__(self, devices: Sequence[Device]) -> None:
        self.devices = {device.name: device for device in devices}
        self.functions = Registry()
        self.variables = Variables()
        self.feeds = Feeds()
        self.meter = Meter()
        self.sessions: dict[str, Session] = {}
        self.stopping = False

    def device(self, name: str | None) -> Device:
        """With no name, the first."""
        if name is None:
            return next(iter(self.devices.values()))
        if name not in self.devices:
            raise NotFound(f"there is no device {quote(name)}; there is {', '.join(self.devices)}")
        return self.devices[name]

    def open_session(self, ttl: float | None) -> Session:
        if self.stopping:
            raise Unavailable("the server is stopping")
        session = Session(self.feeds, self.meter, ttl)
        self.sessions[session.id] = session
        return session

    def close_session(self, session: Session) -> None:
        self.sessions.pop(session.id, None)
        session.close()

    @contextmanager
    def using(self, key: str | None) -> Iterator[Session]:
        """A session that cannot expire meanwhile; with no key, one that lasts only this long."""
        session = self.open_session(None) if key is None else self.sessions.get(key)
        if session is None or self._expire(session):
            raise NotFound(f"there is no session {quote(key)}; it may have expired")
        session.users += 1
        try:
            yield session
        finally:
            session.users -= 1
            session.last_used = time.monotonic()
            if key is None or key not in self.sessions:
                self.close_session(session)

    def _expire(self, session: Session) -> bool:
        idle = 0 if session.users else time.monotonic() - session.last_used
        expired = session.ttl is not None and idle > session.ttl
        if expired:
            self.close_session(session)
        return expired

    def expire_sessions(self) -> None:
        for session in list(self.sessions.values()):
            self._expire(session)

    def stop(self) -> None:
        """Release everything that waits on a feed, so that requests can end."""
        self.stopping = True
        self.feeds.shut("the server is stopping")
