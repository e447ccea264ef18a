"""`tapewire token`, which works on the data directory, whether or not a server is running."""

from __future__ import annotations

import math
from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer
from pydantic import ByteSize, TypeAdapter, ValidationError

from tapewire.errors import InvalidValue, NotFound, quote
from tapewire_service.cli.output import command, size, table
from tapewire_service.cli.serve import DataDir, settings_of
from tapewire_service.store.database import STATE_FILE
from tapewire_service.store.tokens import DEFAULT_NAMESPACE, Limits, Scope, Tokens

app = typer.Typer(help="Create, list and revoke tokens. Changes act at once.", no_args_is_help=True)


def _open(data_dir: Path | None, may_create: bool = False) -> closing[Tokens]:
    if data_dir is not None and not may_create and not data_dir.is_dir():
        raise NotFound(f"there is no data directory {data_dir}")
    return closing(Tokens(settings_of(data_dir=data_dir).directory))


def _bytes(text: str | None) -> int | None:
    """Parse a size such as "500MB" or "8GiB". None, which means no limit, stays None."""
    if text is None:
        return None
    try:
        count = int(TypeAdapter(ByteSize).validate_python(text))
        if count < 2**63:
            return count
    except (ValidationError, OverflowError):
        pass
    raise InvalidValue(f"a size looks like 500MB or 8GiB, not {quote(text)}")


def create(
    name: str,
    scope: Annotated[Scope, typer.Option(help="call only runs registered functions.")] = "full",
    namespace: Annotated[
        str | None,
        typer.Option(help="Another token's, to share it and its quotas.", show_default="NAME"),
    ] = None,
    memory: Annotated[str | None, typer.Option(help="On all devices, such as 8GB.")] = None,
    disk: Annotated[str | None, typer.Option(help="For all that it stores.")] = None,
    sessions: Annotated[int, typer.Option(min=1, max=2**31, help="At once.")] = Limits().sessions,
    seconds: Annotated[float | None, typer.Option(help="For one call.")] = None,
    data_dir: DataDir = None,
) -> None:
    """Print a new token. Only its hash is kept, so this is the one time that it is shown."""
    if seconds is not None and not 0 < seconds < math.inf:
        raise InvalidValue(f"a call's limit is a positive number of seconds, not {seconds}")
    limits = Limits(_bytes(memory), _bytes(disk), sessions, seconds)
    namespace = namespace or name
    with _open(data_dir, may_create=True) as tokens:
        valid = tokens.valid()
        others = [x for x in (valid or {}).values() if x.namespace == namespace]
        if others:  # a limit that was not given is that of the namespace's oldest token
            oldest = min(others, key=lambda x: x.id).limits
            limits = Limits._make(
                y if x is None else x for x, y in zip(limits, oldest, strict=True)
            )
        typer.echo(tokens.create(name, namespace, scope, limits))
    has_served = (settings_of(data_dir=data_dir).directory / STATE_FILE).exists()
    if valid is None and has_served and namespace != DEFAULT_NAMESPACE:
        typer.echo(
            "This is the first token, so the server now needs one. To reach anything that was "
            f"stored without one, create another with --namespace {DEFAULT_NAMESPACE}.",
            err=True,
        )


def list_tokens(data_dir: DataDir = None) -> None:
    """Show the valid tokens, and their limits."""
    with _open(data_dir) as tokens:
        table(
            ["Name", "Namespace", "Scope", "Memory", "Disk", "Sessions", "Seconds"],
            [
                (
                    x.name,
                    x.namespace,
                    x.scope,
                    size(x.limits.memory),
                    size(x.limits.disk),
                    x.limits.sessions,
                    x.limits.seconds,
                )
                for x in (tokens.valid() or {}).values()
            ],
        )


def revoke(name: str, data_dir: DataDir = None) -> None:
    """End a token and its sessions. Its namespace stays, for a new token of the same name."""
    with _open(data_dir) as tokens:
        tokens.revoke(name)


list_tokens.__name__ = "list"
command(app, create, list_tokens, revoke)
