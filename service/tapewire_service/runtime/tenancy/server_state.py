"""Everything that one server holds, and who may reach it."""

from __future__ import annotations

import asyncio
import hmac
import logging
import time
from collections.abc import Callable

from tapewire.errors import Error, Unauthenticated, Unavailable
from tapewire.ir.devices import DeviceSpec
from tapewire_service.backends.base import Device
from tapewire_service.runtime import lease_clock
from tapewire_service.runtime.sessions.session import Session
from tapewire_service.runtime.tenancy.namespace import Namespace
from tapewire_service.runtime.tenancy.placement import Devices
from tapewire_service.runtime.tenancy.tenant import Tenant
from tapewire_service.store.catalog import Catalog
from tapewire_service.store.tokens import DEFAULT_NAMESPACE, OWNER, Token, Tokens, digest

log = logging.getLogger(__name__)
_STOPPING = "the server is stopping"
_WINDING_DOWN = 5.0  # seconds for running calls to reach a point where they can stop


class Runtime:
    """The root of a server's state: its devices, its namespaces and a tenant for each token."""

    def __init__(
        self,
        devices: Devices,
        catalog: Catalog,
        tokens: Tokens | None,
        owner_secret: str | None,
        make_namespace: Callable[[str], Namespace],
    ) -> None:
        self.devices, self.catalog = devices, catalog
        self._tokens, self._make_namespace = tokens, make_namespace
        self._owner = owner_secret and digest(owner_secret.encode())
        self._has_tokens = bool(owner_secret)  # once it has had a token, it always asks for one
        self.namespaces: dict[str, Namespace] = {}
        self._reading: list[dict[str, Token] | None] = []  # empty, or the shared reading
        self.tenants: dict[Token, Tenant] = {}
        self.started, self.stopping = time.monotonic(), False
        self._sampled_at = self.started

    def namespace(self, name: str = DEFAULT_NAMESPACE) -> Namespace:
        if name not in self.namespaces:
            self.namespaces[name] = self._make_namespace(name)
        return self.namespaces[name]

    def sessions(self) -> list[tuple[Tenant, Session]]:
        return [
            (x, session) for x in [*self.tenants.values()] for session in [*x.sessions.values()]
        ]

    def sample(self) -> None:
        """Note every load, and each device's memory. The server calls it once a second."""
        before, now = self._sampled_at, time.monotonic()
        self._sampled_at = now
        totals = [x.account.load for x in self.namespaces.values()]
        for load in (*totals, *(x.account.load for _, x in self.sessions())):
            load.sample(before, now)
        self.devices.sample([x.recent for x in totals])

    def tokens(self) -> list[Token]:
        """The valid tokens, with the owner's if the server has one or asks for none."""
        owner = [OWNER] if self._owner or self.is_open() else []
        return [*owner, *(self._valid() or {}).values()]

    def _valid(self) -> dict[str, Token] | None:
        """Return the valid tokens by digest, or None if there has never been one.

        The database is asked, unless `share_token_reading` has just done so.
        """
        if self._tokens is None:
            return None
        return self._reading[0] if self._reading else self._tokens.valid()

    def share_token_reading(self) -> None:
        """Read the tokens once for all the requests that the event loop is about to start.

        Those arrived before this reading, so none can pass with a token that was revoked before it
        was sent. A request that arrives later is started after the reading has been dropped.
        """
        if not self._reading:
            self._reading.append(self._valid())
            asyncio.get_running_loop().call_soon(self._reading.clear)

    def is_open(self) -> bool:
        """Whether the server asks for no token."""
        if not self._has_tokens:
            self._has_tokens = self._valid() is not None
        return not self._has_tokens

    def authenticate(self, secret: bytes | None) -> Tenant:
        """Return the tenant for a secret. None stands for any caller of a server that `is_open`."""
        key = digest(secret or b"")
        is_owner = secret is None or hmac.compare_digest(key, self._owner or "")
        token = OWNER if is_owner else (self._valid() or {}).get(key)
        if token is None:
            missing = "is missing; send Authorization: Bearer TOKEN, which a proxy must pass on"
            fault = "is wrong or revoked" if secret else missing
            raise Unauthenticated(f"the token {fault}")
        if self.stopping:
            raise Unavailable(_STOPPING)
        if token not in self.tenants:
            self.tenants[token] = Tenant(token, self.namespace(token.namespace), self.devices)
        return self.tenants[token]

    def review(self) -> None:
        """End the sessions whose lease has run out, and the work of tokens that are revoked."""
        lease_clock.tick()
        for tenant in self.tenants.values():
            tenant.expire_sessions()
        valid = set(self.tokens())
        for token in self.tenants.keys() - valid:
            reason = "the server now needs a token" if token is OWNER else "its token was revoked"
            tenant = self.tenants.pop(token)
            tenant.refusal = Unauthenticated(reason)
            tenant.close_sessions(reason)
        for namespace in self.namespaces.values():
            namespace.jobs.review(valid)

    def take_over(self) -> None:
        """Load the variables, feeds and jobs that the last server left."""

        def device_for(name: str) -> Device:
            if not (spec := DeviceSpec.parse(name)).is_parallel:
                return self.devices.by_name.get(name) or self.devices.get(None)
            if not self.devices.by_name.keys() >= {*spec.components}:
                raise Unavailable(f"the last server left variables on {name}; serve those devices")
            return self.devices.get(name)

        for namespace in map(self.namespace, self.catalog.namespaces()):
            namespace.keeper.load(device_for, namespace.account)
        self.catalog.room.keep_for(
            lambda: sum(x.keeper.state_bytes() for x in [*self.namespaces.values()])
        )

    def begin(self) -> None:
        """Mark the saved state as in use, and remove stray files.

        Call it before the first request, but only once a signal would lead to `hand_over`.
        """
        for namespace in self.namespaces.values():
            namespace.keeper.begin()
        self.catalog.sweep(0)

    def write_behind(self) -> None:
        """Start a background cut in each namespace that is due for one."""
        for namespace in self.namespaces.values():
            namespace.keeper.cut_if_due()

    async def stop(self) -> None:
        """Release every waiter, cancel every call, and then end every session."""
        self.stopping, deadline = True, time.monotonic() + _WINDING_DOWN
        for tenant in self.tenants.values():
            tenant.refusal = Unavailable(_STOPPING)
            tenant.serving.flush()
        for namespace in self.namespaces.values():
            namespace.jobs.stop(_STOPPING)
            namespace.feeds.shut(_STOPPING)
        lanes = [session.lane for _, session in self.sessions()]
        for lane in lanes:
            lane.close(Unavailable(_STOPPING))
        jobs = [x.jobs for x in self.namespaces.values()]
        while time.monotonic() < deadline and (
            any(x.backlog() for x in lanes) or any(x.is_busy() for x in jobs)
        ):
            await asyncio.sleep(0.01)
        await asyncio.sleep(0.05)  # for the replies to those who waited on a feed or a call
        for tenant in self.tenants.values():
            tenant.close_sessions(_STOPPING)

    def hand_over(self) -> bool:
        """After `stop`, take each namespace's last cut. Returns whether everything was kept."""
        is_whole = True
        for namespace in self.namespaces.values():
            try:
                is_whole &= namespace.keeper.cut(is_final=True)
            except (Error, MemoryError) as error:
                log.error("Could not keep the namespace %s: %s", namespace.name, error)
                is_whole = False
        return is_whole
