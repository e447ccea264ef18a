"""The `tapewire` command."""

from __future__ import annotations

import logging
from pathlib import Path
from typing import Annotated

import typer
from pydantic import ValidationError

from tapewire.errors import Error
from tapewire_service.devices import heap
from tapewire_service.server import Server
from tapewire_service.settings import Settings

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
log = logging.getLogger(__name__)
_KERNELS = {"c": "fused C kernels", "cuda": "fused CUDA kernels", "numpy": "plain NumPy"}


@app.callback()
def main() -> None:
    """Run NumPy functions, with gradients, for clients somewhere else."""


def _announce(server: Server) -> None:
    for device in server.runtime.devices.values():
        log.info("Device %s: %s, %s", device.name, device.description, _KERNELS[device.kernels])
    log.info("Serving on %s", server.url)


@app.command()
def serve(
    host: Annotated[
        str | None, typer.Option(help="Any but loopback needs a token.", show_default="127.0.0.1")
    ] = None,
    port: Annotated[
        int | None, typer.Option(help="0 takes a free one.", show_default="8470")
    ] = None,
    data_dir: Annotated[
        Path | None, typer.Option(help="Holds compiled kernels.", show_default="the user's cache")
    ] = None,
    devices: Annotated[
        str | None,
        typer.Option(help="Such as gpu:0,cpu:0.", show_default="every GPU, else the CPU"),
    ] = None,
    gpu_memory: Annotated[
        float | None,
        typer.Option(help="The share of a card's free memory to use.", show_default="0.9"),
    ] = None,
) -> None:
    """Run a server. TAPEWIRE_TOKEN turns on bearer auth; each flag has a TAPEWIRE_* variable."""
    flags = {name: value for name, value in locals().items() if value is not None}
    heap.prepare()
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("uvicorn").setLevel(logging.WARNING)
    try:
        server = Server(Settings(**flags), _announce)
    except (ValidationError, Error) as error:
        faults = error.errors() if isinstance(error, ValidationError) else []
        reason = "; ".join(f"{x['loc'][0]}: {x['msg']}" for x in faults) or error
        typer.echo(f"Error: {reason}", err=True)
        raise typer.Exit(2) from None
    server.serve_forever()
