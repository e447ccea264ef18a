"""The server process: it builds the runtime and the application, and runs them on uvicorn."""

from __future__ import annotations

import asyncio
import importlib.util
import ipaddress
import logging
import socket
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING

import uvicorn
from fastapi import FastAPI
from filelock import FileLock, Timeout

from tapewire.errors import Error, InvalidValue, Unavailable
from tapewire.wire.frames import MAX_FRAME_BYTES
from tapewire_service import threads, workers
from tapewire_service.api import local_peers
from tapewire_service.api.app import create_app
from tapewire_service.api.connections import Bounds
from tapewire_service.api.idempotency import IdempotencyKeys
from tapewire_service.api.stream.link import Handshake
from tapewire_service.backends import heap
from tapewire_service.backends.discovery import open_devices
from tapewire_service.private_socket import PrivateSocket
from tapewire_service.runtime.execution.compiling import Compiler
from tapewire_service.runtime.execution.executables import ExecutableCache
from tapewire_service.runtime.tenancy.namespace import Namespace
from tapewire_service.runtime.tenancy.placement import Devices
from tapewire_service.runtime.tenancy.server_state import Runtime
from tapewire_service.settings import LOCK_FILE, Settings
from tapewire_service.store.catalog import Catalog
from tapewire_service.store.named_store import NamedStore
from tapewire_service.store.namespace_store import NamespaceStore
from tapewire_service.store.project_store import ProjectStore
from tapewire_service.store.tokens import Tokens

if TYPE_CHECKING:
    from tapewire_service.backends.ray.cluster import Cluster

log = logging.getLogger(__name__)
_IDLE_TICKS = 100
_DAY = 86_400  # seconds


def _listen(settings: Settings, is_open: bool) -> socket.socket:
    """Bind the listening socket. A server that `is_open`, with no token, must use loopback."""
    host, port = settings.host, settings.port
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, *_, address = min(found, key=lambda entry: entry[0])  # IPv4 first
        if is_open and not ipaddress.ip_address(address[0]).is_loopback:
            raise InvalidValue(
                f"other machines could reach {host}, so it needs a token: "
                "run `tapewire token create NAME`, or set TAPEWIRE_TOKEN"
            )
        return socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        raise Unavailable(f"cannot listen on {host} port {port}: {error}") from None


def _url(listener: socket.socket, settings: Settings) -> str:
    host, port = listener.getsockname()[:2]
    scheme = "https" if settings.tls_cert else "http"
    return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"


def _claim(directory: Path, stack: ExitStack) -> None:
    """Lock the data directory against other servers, until `stack` closes."""
    try:
        directory.mkdir(parents=True, exist_ok=True, mode=0o700)
        stack.enter_context(FileLock(directory / LOCK_FILE, timeout=2, thread_local=False))
    except Timeout:
        raise Unavailable(f"another server uses {directory}; give this one a --data-dir") from None
    except OSError as error:
        raise Unavailable(f"cannot use the data directory {directory}: {error.strerror}") from None


def _devices(settings: Settings, stack: ExitStack) -> tuple[Devices, Cluster | None]:
    """Open this machine's devices, or with `--ray` those of the cluster, which is returned too."""
    if settings.ray is None:
        local = open_devices(settings.device_names, settings.kernel_cache, settings.cards)
        return Devices(local), None
    if settings.devices:
        raise InvalidValue("--ray takes every device of its cluster, so leave --devices out")
    if importlib.util.find_spec("ray") is None:
        raise Unavailable("--ray needs the ray extra: pip install 'tapewire[ray]'")
    from tapewire_service.backends.ray.cluster import Cluster

    cluster = stack.enter_context(closing(Cluster(settings.ray, settings.cards)))
    devices = Devices(cluster.devices)
    cluster.watch(devices.add)
    return devices, cluster


def _namespace_maker(
    settings: Settings, catalog: Catalog, bounds: Bounds, embedded: bool
) -> Callable[[str], Namespace]:
    """Return a function that builds a namespace, with its stores and compiler, from its name."""
    executables = ExecutableCache()
    shared = settings.directory / "embedded"
    is_project = embedded and settings.project_directory != shared

    def make(name: str) -> Namespace:
        store = ProjectStore(shared, catalog, name) if is_project else NamespaceStore(catalog, name)
        named_store = None if embedded else NamedStore(catalog, name)
        seconds, cache = settings.compile_seconds, settings.kernel_cache
        compiler = Compiler(seconds, cache, not embedded, executables)
        namespace = Namespace(name, store, named_store, compiler)
        namespace.feeds.max_requests = bounds.waiting_per_namespace
        return namespace

    return make


def _configure(app: FastAPI, settings: Settings, bounds: Bounds) -> uvicorn.Config:
    if settings.tls_key and not settings.tls_cert:
        raise InvalidValue("--tls-key needs --tls-cert")
    config = uvicorn.Config(
        app,
        log_config=None,
        access_log=False,
        server_header=False,
        ssl_certfile=settings.tls_cert,
        ssl_keyfile=settings.tls_key,
        http=bounds.protocol(settings.lease),
        ws=Handshake,
        ws_max_size=MAX_FRAME_BYTES,
        ws_per_message_deflate=False,  # twenty times slower, and floats do not compress
        ws_ping_interval=None,  # the stream has its own signs of life
        timeout_keep_alive=75,  # longer than clients keep a connection, so they close it first
        timeout_graceful_shutdown=3,
    )
    try:
        config.load()
    except OSError as error:
        raise InvalidValue(f"cannot use the TLS certificate and key: {error}") from None
    return config


class Server(uvicorn.Server):
    """A uvicorn server whose constructor binds the socket, opens the devices and loads state.

    An `embedded` server persists only checkpoints and exports, in a folder that other embedded
    servers may share. It has one tenant, and so needs no worker processes.
    """

    def __init__(
        self, settings: Settings, on_ready: Callable[[Server], None], embedded: bool = False
    ) -> None:
        self._on_ready, self._embedded = on_ready, embedded
        self.on_stopped: Callable[[int], object] = lambda status: None
        """Called with the exit status, once all that can be saved is on disk."""
        self.spare_workers = 0
        """How many worker processes are kept ready, so that a large def need not wait for one."""
        self._changes = self._released_at = 0
        directory = settings.project_directory if embedded else settings.directory
        tokens = None
        secret = settings.token.get_secret_value() if settings.token else None
        with ExitStack() as stack:
            if not embedded:
                _claim(directory, stack)
                tokens = stack.enter_context(closing(Tokens(directory)))
            is_open = not secret and (tokens is None or tokens.valid() is None)
            private = PrivateSocket(directory) if settings.private and not embedded else None
            listener = private.listen() if private else _listen(settings, is_open)
            self._socket = stack.enter_context(listener)
            devices, self._cluster = _devices(settings, stack)
            catalog = Catalog(directory)
            stack.callback(catalog.database.close)
            bounds = Bounds()
            make_namespace = _namespace_maker(settings, catalog, bounds, embedded)
            self.runtime = Runtime(devices, catalog, tokens, secret, make_namespace)
            app = create_app(self.runtime, settings.lease, bounds)
            super().__init__(_configure(app, settings, bounds))
            self._idempotency_keys: IdempotencyKeys = app.state.idempotency_keys
            if not embedded:
                self.runtime.take_over()
                self._idempotency_keys.load(catalog)
            elif catalog.folder.exists():
                with suppress(Error):  # the first use of a checkpoint will report it
                    catalog.sweep(_DAY)
            self._resources = stack.pop_all()
        self._is_private = private is not None
        self.url = f"unix:{private.path}" if private else _url(self._socket, settings)

    def knows_its_users(self) -> bool:
        """Whether the system tells whose a loopback connection is."""
        return local_peers.can_tell(self._socket.getsockname()[:2])

    def serve_forever(self) -> None:
        with self._resources:
            self.run([self._socket])

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        if not self._embedded:  # only now does a signal lead to `shutdown`
            self.runtime.begin()
        await super().startup(sockets)
        self._on_ready(self)

    async def on_tick(self, counter: int) -> bool:
        """Do the periodic work, and return whether to exit. Uvicorn calls it ten times a second.

        Freed memory goes back to the system once the server is idle.
        """
        with suppress(Error):  # the tokens cannot be read, and requests say so
            self.runtime.review()
        if counter % 5 == 0:
            self.runtime.write_behind()
        if counter % 10 == 0:
            self.runtime.sample()
            threads.start(partial(workers.tidy, self.spare_workers))
        if counter % _IDLE_TICKS == 0:
            changes = sum(x.account.changes for x in self.runtime.namespaces.values())
            is_idle = changes == self._changes
            self._changes = changes
            if is_idle and changes != self._released_at:
                self._released_at = self._changes
                await asyncio.to_thread(heap.release_freed_memory)
        return await super().on_tick(counter) or bool(self._faults())

    def _faults(self) -> list[str]:
        """Return the faults of local devices and of the cluster, which only a restart can mend."""
        faults = [x.fault for x in self.runtime.devices if x.fault and x.is_local]
        if self._cluster is not None and self._cluster.fault:
            faults.append(self._cluster.fault)
        return faults

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Begin a graceful stop. Unlike in uvicorn, a second signal does not cut it short."""
        self.should_exit = True

    def _hand_over(self) -> bool:
        """Save the state for the next server, and return whether all of it was saved."""
        is_whole = self.runtime.hand_over()
        try:
            self._idempotency_keys.save(self.runtime.catalog)
        except Error as error:
            log.error("Could not keep the idempotency keys: %s", error)
            return False
        return is_whole

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        faults = self._faults()
        for fault in faults:
            log.critical("%s", fault)
        log.info("Stopping")
        if self._is_private:  # so that a login waits for the next server, and is not refused
            for listener in self.servers:
                listener.close()
        try:
            await self.runtime.stop()
            await super().shutdown(sockets)
            if requests := self.server_state.tasks:  # cancelled ones return their feed items
                await asyncio.wait(requests, timeout=1)
        finally:
            is_whole = self._embedded or self._hand_over()
        log.info("Stopped")
        self.on_stopped(0 if is_whole and not faults else 1)
