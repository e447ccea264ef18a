"""Running the application on uvicorn."""

from __future__ import annotations

import asyncio
import ipaddress
import socket
from collections.abc import Callable

import uvicorn

from tapewire.errors import InvalidValue, Unavailable
from tapewire.wire.frames import MAX_FRAME_BYTES
from tapewire_service.api.app import create_app
from tapewire_service.api.stream.link import Handshake
from tapewire_service.devices import heap
from tapewire_service.devices.discovery import open_devices
from tapewire_service.runtime.state import Runtime
from tapewire_service.settings import Settings

_IDLE_TICKS = 100


def _listen(settings: Settings) -> socket.socket:
    host, port = settings.host, settings.port
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, *_, address = min(found, key=lambda entry: entry[0])  # IPv4 first
        if settings.token is None and not ipaddress.ip_address(address[0]).is_loopback:
            raise InvalidValue(
                f"other machines could reach {host}, so it needs a token: set TAPEWIRE_TOKEN"
            )
        return socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        raise Unavailable(f"cannot listen on {host} port {port}: {error}") from None


class Server(uvicorn.Server):
    """Binds its socket and opens its devices when it is made."""

    def __init__(self, settings: Settings, on_ready: Callable[[Server], None]) -> None:
        self._socket, self._on_ready = _listen(settings), on_ready
        host, port = self._socket.getsockname()[:2]
        self.url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        try:
            devices = open_devices(
                settings.device_names, settings.kernel_cache, settings.gpu_memory
            )
        except BaseException:
            self._socket.close()
            raise
        self.runtime = Runtime(devices)
        self._changes = self._released_at = 0
        config = uvicorn.Config(
            create_app(self.runtime, settings.token.get_secret_value() if settings.token else None),
            log_config=None,
            access_log=False,
            server_header=False,
            ws=Handshake,
            ws_max_size=MAX_FRAME_BYTES,
            ws_per_message_deflate=False,  # twenty times slower, and floats do not compress
            ws_ping_timeout=None,  # a peer that holds the GIL cannot answer in time
            timeout_keep_alive=75,  # longer than clients keep a connection, so they close it first
            timeout_graceful_shutdown=5,
        )
        super().__init__(config)

    def serve_forever(self) -> None:
        self.run([self._socket])

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._on_ready(self)

    async def on_tick(self, counter: int) -> bool:
        """Ten times a second. Freed memory goes back to the system once the server is idle."""
        if counter % _IDLE_TICKS == 0:
            before, self._changes = self._changes, self.runtime.meter.changes
            if before == self._changes != self._released_at:
                self._released_at = self._changes
                await asyncio.to_thread(heap.release_freed_memory)
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self.runtime.stop()
        await super().shutdown(sockets)
