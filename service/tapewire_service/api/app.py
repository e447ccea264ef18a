"""The FastAPI application."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib import metadata

from fastapi import FastAPI

from tapewire_service.api import errors
from tapewire_service.api.auth import RequireToken
from tapewire_service.api.idempotency import Replies
from tapewire_service.api.routes import feeds, functions, server, sessions, tapes, variables
from tapewire_service.api.stream import endpoint
from tapewire_service.runtime.state import Runtime


def create_app(runtime: Runtime, token: str | None) -> FastAPI:
    async def expire_sessions() -> None:
        while True:
            await asyncio.sleep(0.5)
            runtime.expire_sessions()

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        reaper = asyncio.create_task(expire_sessions())
        yield
        reaper.cancel()

    app = FastAPI(
        title="Tapewire",
        summary="Runs function defs, with gradients. The SDK uses the WebSocket at /v1/stream.",
        version=metadata.version("tapewire"),
        lifespan=lifespan,
        docs_url=None,  # both pages would load scripts from a CDN
        redoc_url=None,
        redirect_slashes=False,
        generate_unique_id_function=lambda route: route.name,
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    app.state.runtime, app.state.replies = runtime, Replies()
    errors.install(app)
    for module in (server, functions, sessions, tapes, variables, feeds, endpoint):
        app.include_router(module.router)
    if token is not None:
        app.add_middleware(RequireToken, token=token)
    return app
