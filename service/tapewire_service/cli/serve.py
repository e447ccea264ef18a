"""`tapewire serve`, and the options and settings that other commands share with it."""

from __future__ import annotations

import logging
import os
import secrets
import signal
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from pydantic import SecretStr

from tapewire_service import logs, workers
from tapewire_service.backends import heap
from tapewire_service.private_socket import PrivateSocket
from tapewire_service.settings import Settings

if TYPE_CHECKING:
    from tapewire_service.server import Server

log = logging.getLogger(__name__)
KERNELS = {"c": "fused C kernels", "cuda": "fused CUDA kernels", "numpy": "plain NumPy"}
"""How to describe each `Device.codegen_kind` to a user."""
_SPARE_WORKERS = 1


def _flag(text: str, default: str | bool = False) -> Any:
    return typer.Option(help=text, show_default=default)


DataDir = Annotated[
    Path | None, _flag("Holds tokens, checkpoints and saved state.", "~/.local/share/tapewire")
]
DeviceNames = Annotated[str | None, _flag("Such as gpu:0,cpu:0.", "every GPU, else the CPU")]


def settings_of(**flags: Any) -> Settings:
    """Build the settings. A flag that is None leaves its setting to the environment or default."""
    return Settings(**{name: value for name, value in flags.items() if value is not None})


def _announce(server: Server) -> None:
    for device in server.runtime.devices:
        log.info("Device %s: %s, %s", device.name, device.description, KERNELS[device.codegen_kind])
    log.info("Data in %s", server.runtime.catalog.folder.parent)
    if server.runtime.is_open():
        remedy = "`tapewire token create NAME`"
        if server.knows_its_users():
            log.info("Only you and root may connect. For other users or a proxy, run %s", remedy)
        else:
            log.warning("Any user or proxy on this machine may connect, until %s", remedy)
    log.info("Serving on %s", server.url)


def _build(settings: Settings) -> Server:
    """Build the server. A private one gets a new token, which only its user can read."""
    # This import would double the time that every other command takes, and so each ssh:// login.
    from tapewire_service.server import Server

    heap.prepare()
    private = PrivateSocket(settings.directory) if settings.private else None
    token = secrets.token_urlsafe(32)

    def announce(server: Server) -> None:
        if private:
            private.announce(token)
        _announce(server)

    def end(status: int) -> None:
        if private and status == 0:
            private.withdraw()
        os._exit(status)  # an ordinary exit would wait for work that cannot be cancelled

    if private:  # ssh does the encrypting
        changes = {"token": SecretStr(token), "tls_cert": None, "tls_key": None}
        settings = settings.model_copy(update=changes)
    server = Server(settings, announce)
    server.on_stopped = end
    return server


def serve(
    host: Annotated[str | None, _flag("Any but loopback needs a token.", "127.0.0.1")] = None,
    port: Annotated[int | None, _flag("0 takes a free one.", "8470")] = None,
    data_dir: DataDir = None,
    devices: DeviceNames = None,
    ray: Annotated[
        str | None, _flag("Take the devices of the Ray cluster at this address.")
    ] = None,
    gpu_memory: Annotated[float | None, _flag("The share of a card's free memory.", "0.9")] = None,
    fast_paths: Annotated[
        bool | None, _flag("Whether a card may use graphs, cuBLAS, cuDNN and vectors.", "yes")
    ] = None,
    lease: Annotated[
        float | None, _flag("Seconds that a session outlasts a lost connection.", "60")
    ] = None,
    compile_seconds: Annotated[float | None, _flag("For each stage of a def.", "300")] = None,
    tls_cert: Annotated[Path | None, _flag("Serve HTTPS with this PEM certificate.")] = None,
    tls_key: Annotated[Path | None, _flag("Its key, if that is in a file of its own.")] = None,
    log_format: Annotated[str | None, _flag("json or text.", "text on a terminal")] = None,
    log_level: Annotated[str | None, _flag("debug, info, warning or error.", "info")] = None,
    private: Annotated[
        bool | None, _flag("Open no port, and serve only you, through ssh:// URLs.")
    ] = None,
) -> None:
    """Run a server. Each flag has a TAPEWIRE_* variable, and TAPEWIRE_TOKEN is an admin's token."""
    settings = settings_of(**locals())
    as_json = settings.log_format == "json" if settings.log_format else not sys.stderr.isatty()
    logs.configure(as_json, settings.log_level)
    workers.tidy(_SPARE_WORKERS)  # it loads while the server does, and so is ready for a first def
    server = _build(settings)
    server.spare_workers = _SPARE_WORKERS
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup
        signal.signal(signal.SIGHUP, server.handle_exit)
    server.serve_forever()
