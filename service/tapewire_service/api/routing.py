"""What every route shares: lenient JSON, idempotency, and stopping when the client leaves."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from functools import partial
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Query, Request, Response
from fastapi.routing import APIRoute
from starlette.requests import HTTPConnection

from tapewire.errors import Cancelled
from tapewire_service.api import bodies
from tapewire_service.api.errors import respond
from tapewire_service.api.models import ErrorReply
from tapewire_service.runtime.feeding import seconds
from tapewire_service.runtime.state import Runtime

Handler = Callable[[Request], Awaitable[Response]]


class _Read(Request):
    """A request whose body is JSON, whatever its content type says: `curl -d` sends a form's."""

    def __init__(self, request: Request, body: bytes, parsed: Any) -> None:
        headers = [pair for pair in request.scope["headers"] if pair[0] != b"content-type"]
        request.scope["headers"] = [*headers, (b"content-type", b"application/json")]
        super().__init__(request.scope, request.receive)
        self._text, self._parsed = body, parsed

    async def body(self) -> bytes:
        return self._text

    async def json(self) -> Any:
        return self._parsed


async def _while_connected(handler: Handler, request: Request) -> Response | None:
    """Cancels the handler if the client leaves. None means that this stopped it in time."""
    work = asyncio.ensure_future(handler(request))
    gone = asyncio.ensure_future(request.receive())  # the body has been read
    try:
        await asyncio.wait([work, gone], return_when=asyncio.FIRST_COMPLETED)
    finally:
        gone.cancel()
        left = work.cancel()
    await asyncio.wait([work])
    if work.cancelled() or (left and isinstance(work.exception(), Cancelled)):
        return None
    error = work.exception()
    return respond(error) if isinstance(error, Exception) else work.result()


class Route(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handler = super().get_route_handler()

        async def serve(request: Request) -> Response | None:
            if request.method != "POST" and self.body_field is None:
                return await handler(request)
            body = await bodies.collect(request.stream())
            body = body if body.strip() else b""
            parsed = await bodies.sized(len(body), partial(bodies.parse, body or b"null"))
            run = partial(_while_connected, handler, _Read(request, body, parsed))
            if request.method == "POST" and "idempotency-key" in request.headers:
                response: Response | None = await request.app.state.replies.once(request, body, run)
                return response
            return await run()

        async def route(request: Request) -> Response:
            try:
                return await serve(request) or respond(Cancelled("the client has left"))
            except Exception as error:
                return respond(error)

        return route


def router(tag: str, prefix: str = "") -> APIRouter:
    errors: dict[int | str, dict[str, Any]] = {"4XX": {"model": ErrorReply}}
    return APIRouter(prefix=prefix, tags=[tag], route_class=Route, responses=errors)


async def _runtime(connection: HTTPConnection) -> Runtime:
    runtime: Runtime = connection.app.state.runtime
    return runtime


async def _timeout(
    timeout_ms: Annotated[
        float | None, Query(ge=0, description="How long to wait on a feed; by default, for ever.")
    ] = None,
) -> float | None:
    return seconds(timeout_ms)


Server = Annotated[Runtime, Depends(_runtime)]
Timeout = Annotated[float | None, Depends(_timeout)]
