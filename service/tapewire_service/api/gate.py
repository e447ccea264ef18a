"""Authentication and admission control, for HTTP requests and streams alike."""

from __future__ import annotations

import asyncio
import ipaddress
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tapewire.errors import DeadlineExceeded, Error, Forbidden
from tapewire_service.api import dashboard, local_peers
from tapewire_service.api.connections import Bounds
from tapewire_service.api.errors import respond
from tapewire_service.runtime import lease_clock
from tapewire_service.runtime.tenancy.namespace import Namespace
from tapewire_service.runtime.tenancy.server_state import Runtime
from tapewire_service.runtime.tenancy.tenant import Tenant

PROBES = ("/healthz", "/readyz", "/v2/health/live", "/v2/health/ready")
_PUBLIC = {*PROBES, *dashboard.FILES}  # they hold no data, and need no token
_PROXY_HEADERS = "forwarded", "via", "x-real-ip"
_LEAST_BYTES = 64 * 1024  # of a body that must arrive in each `patience` seconds
_CROWD = 64  # concurrent requests of one namespace, past which new ones are paced


def _is_loopback(host: str) -> bool:
    try:
        name = urlsplit(f"//{host}").hostname or ""
        return name == "localhost" or ipaddress.ip_address(name).is_loopback
    except ValueError:
        return False


def _refuse_proxies(scope: Scope, headers: Headers) -> None:
    """Refuse a proxied request, through which anyone would seem to be on this machine.

    By default nginx adds no header. Its older versions show themselves by speaking HTTP/1.0.
    """
    signs = [x for x in headers if x in _PROXY_HEADERS or x.startswith("x-forwarded-")]
    if signs or scope.get("http_version") == "1.0":
        raise Forbidden(
            f"this request seems to come through a proxy ({signs[0] if signs else 'HTTP/1.0'}), "
            "which a server without a token refuses; run `tapewire token create NAME`"
        )


def _refuse_other_users(scope: Scope) -> None:
    """Refuse this machine's other accounts. A proxy that shows no sign mostly runs under one."""
    if local_peers.is_a_stranger(scope.get("client"), scope["server"]):
        raise Forbidden(
            "a server without a token answers only to the user who runs it, and cannot see that "
            "this connection is theirs; for other users or a proxy, run "
            "`tapewire token create NAME`"
        )


def _refuse_web_pages(scope: Scope, headers: Headers) -> None:
    """Protect a server without a token from cross-site requests and DNS rebinding.

    A server with a token needs no such check, since a web page cannot know the token.
    """
    host, origin = headers.get("host", "localhost"), headers.get("origin")
    if not _is_loopback(host):
        raise Forbidden("a server without a token answers only to localhost; set a token")
    if scope["path"] in dashboard.FILES and headers.get("sec-fetch-mode") == "navigate":
        return  # the user has followed a link, and the other page sees nothing of this one
    is_foreign = origin is not None and origin not in (f"http://{host}", f"https://{host}")
    if is_foreign or headers.get("sec-fetch-site", "none") not in ("none", "same-origin"):
        raise Forbidden("a web page cannot use a server that has no token")


class _Body:
    """An ASGI `receive` that times out a stalled body, to free what the request has reserved."""

    def __init__(self, receive: Receive, namespace: Namespace, patience: float) -> None:
        self._receive, self._namespace, self._patience = receive, namespace, patience
        self._waited, self._bytes, self._is_whole = 0.0, 0, False

    async def __call__(self) -> Message:
        if self._is_whole:
            return await self._receive()
        self._namespace.uploads += 1
        try:
            message = await self._next()
        finally:
            self._namespace.uploads -= 1
        self._is_whole = not message.get("more_body")
        self._bytes += len(message.get("body", b""))
        if self._bytes >= _LEAST_BYTES:
            self._waited, self._bytes = 0.0, 0
        return message

    async def _next(self) -> Message:
        """Receive a message. Only time that passes on the lease clock counts as waiting."""
        while self._waited < self._patience:
            began = lease_clock.now()
            try:
                async with asyncio.timeout(self._patience - self._waited + 0.01):
                    return await self._receive()
            except TimeoutError:
                pass
            finally:
                self._waited += lease_clock.now() - began
        raise DeadlineExceeded(
            f"the body has stalled: less than {_LEAST_BYTES:,} bytes came in {self._patience:g} s"
        )


class Gate:
    """Middleware that authenticates and admits a request, and puts its `tenant` in its state.

    When the request ends, the memory that was charged for its body is released. A body may stall
    for `patience` seconds.
    """

    def __init__(self, app: ASGIApp, runtime: Runtime, bounds: Bounds, patience: float) -> None:
        self._app, self._runtime, self._bounds, self._patience = app, runtime, bounds, patience

    def _authenticate(self, scope: Scope) -> Tenant | None:
        """Return the request's tenant, or None for a public path. Raise if it is refused."""
        headers = Headers(scope=scope)
        self._runtime.share_token_reading()
        if is_open := self._runtime.is_open():
            _refuse_web_pages(scope, headers)
            if scope["path"] not in PROBES:
                _refuse_proxies(scope, headers)
                _refuse_other_users(scope)
        if scope["path"] in _PUBLIC:
            return None
        scheme, _, secret = headers.get("authorization", "").partition(" ")
        secret = secret.strip() if scheme.lower() == "bearer" else ""
        return self._runtime.authenticate(None if is_open else secret.encode("latin-1"))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            tenant = None if scope["type"] == "lifespan" else self._authenticate(scope)
        except Error as error:
            return await respond(error, scope["path"])(scope, receive, send)
        if tenant is None:
            return await self._app(scope, receive, send)
        app, state, namespace = self._app, scope["state"], tenant.namespace
        state.update(tenant=tenant, body_bytes=0, charges=[])
        namespace.requests += 1
        self._bounds.requests += 1
        try:
            if scope["type"] == "http":
                receive = _Body(receive, namespace, self._patience)
                try:
                    self._bounds.admit(namespace)
                    if namespace.requests > _CROWD:
                        await namespace.loop_share.pace()
                except Error as error:
                    app = respond(error, scope["path"])
            return await app(scope, receive, send)
        finally:
            namespace.requests -= 1
            self._bounds.requests -= 1
            tenant.body_bytes -= state["body_bytes"]
            state["charges"].clear()
