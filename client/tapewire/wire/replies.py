"""The stream's replies, from server to client. `command` is the number of the one answered."""

from __future__ import annotations

from typing import Any

from tapewire import errors
from tapewire.wire.commands import Message


class Welcome(Message):
    """The first message on each connection. The client goes on from the command `expected`."""

    session: str
    devices: list[str]  # the session's default first
    lease: float  # seconds for which the session outlasts a connection
    expected: int


class Received(Message):
    """All commands before `expected` have come. It is also a sign of life."""

    expected: int


class Done(Message):
    command: int
    value: Any = None


class Data(Message):
    """The next bytes of a Read."""

    command: int
    data: memoryview


class Failed(Message):
    """`cause` is the command in which the failure began. That one is always reported first."""

    command: int
    cause: int
    kind: str
    message: str
    node: int | None
    function: str | None = None  # the id of the def that has the node, if it is not the command's

    @classmethod
    def of(cls, command: int, error: errors.Error) -> Failed:
        cause = command if error._command is None else error._command
        return cls(command, cause, type(error).__name__, str(error), error._node, error._function)


class Printed(Message):
    """Text from a def's `print` node."""

    text: str


class Timed(Message):
    """Each row is a def's id if it is not the command's own, a node of that, and seconds."""

    command: int
    rows: list[tuple[str | None, int, float]]
    compiling: float


class Waiting(Message):
    """The session has waited for a long time on this feed."""

    feed: str
    wants: str
    seconds: float


class Ack(Message):
    """The main lane has finished all up to `command`. `credit` is their total cost so far."""

    command: int
    credit: int


Reply = Welcome | Received | Done | Data | Failed | Printed | Timed | Waiting | Ack
