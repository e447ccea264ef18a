"""Bearer authentication, for requests and streams alike."""

from __future__ import annotations

import hmac

from starlette.types import ASGIApp, Receive, Scope, Send

from tapewire.errors import Unauthenticated
from tapewire_service.api.errors import respond

_OPEN = ("/healthz", "/readyz")  # for probes, which hold no secrets


class RequireToken:
    def __init__(self, app: ASGIApp, token: str) -> None:
        self._app, self._token = app, token.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "lifespan" and scope["path"] not in _OPEN:
            header = dict(scope["headers"]).get(b"authorization", b"")
            scheme, _, token = header.partition(b" ")
            if scheme.lower() != b"bearer" or not hmac.compare_digest(token.strip(), self._token):
                fault = "is wrong" if token else "is missing; send Authorization: Bearer TOKEN"
                await respond(Unauthenticated(f"the token {fault}"))(scope, receive, send)
                return
        await self._app(scope, receive, send)
