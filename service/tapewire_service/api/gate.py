"""Who may come in, for requests and streams alike."""

from __future__ import annotations

import ipaddress
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from tapewire.errors import Error, Forbidden
from tapewire_service.api import dashboard
from tapewire_service.api.errors import respond
from tapewire_service.runtime.state import Runtime

PROBES = ("/healthz", "/readyz", "/v2/health/live", "/v2/health/ready")
_PUBLIC = {*PROBES, *dashboard.FILES}  # they hold no data, and need no token


def _is_loopback(host: str) -> bool:
    try:
        name = urlsplit(f"//{host}").hostname or ""
        return name == "localhost" or ipaddress.ip_address(name).is_loopback
    except ValueError:
        return False


def _refuse_web_pages(headers: Headers) -> None:
    """A page cannot know a token. Without one, it could post here, or point its own name here."""
    host, origin = headers.get("host", "localhost"), headers.get("origin")
    if not _is_loopback(host):
        raise Forbidden("a server without a token answers only to localhost; set a token")
    is_foreign = origin is not None and origin not in (f"http://{host}", f"https://{host}")
    if is_foreign or headers.get("sec-fetch-site", "none") not in ("none", "same-origin"):
        raise Forbidden("a web page cannot use a server that has no token")


class Gate:
    """Puts the token's `tenant` in the request's state."""

    def __init__(self, app: ASGIApp, runtime: Runtime) -> None:
        self._app, self._runtime = app, runtime

    def _admit(self, scope: Scope) -> None:
        headers = Headers(scope=scope)
        if is_open := self._runtime.is_open():
            _refuse_web_pages(headers)
        if scope["path"] not in _PUBLIC:
            scheme, _, secret = headers.get("authorization", "").partition(" ")
            secret = secret.strip() if scheme.lower() == "bearer" else ""
            scope["state"]["tenant"] = self._runtime.authenticate(
                None if is_open else secret.encode("latin-1")
            )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app, state = self._app, scope["state"]
        if scope["type"] != "lifespan":
            try:
                self._admit(scope)
            except Error as error:
                app = respond(error, scope["path"])
        state["body_bytes"] = 0
        try:
            await app(scope, receive, send)
        finally:
            if state["body_bytes"]:
                state["tenant"].body_bytes -= state["body_bytes"]
