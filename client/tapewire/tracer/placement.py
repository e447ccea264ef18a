"""Which session and device a call goes to."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence

from tapewire.errors import InvalidValue, TraceError
from tapewire.ir.devices import DeviceSpec
from tapewire.remote import session as sessions
from tapewire.remote.session import Session
from tapewire.tracer.context import context
from tapewire.tracer.tensor import Tensor
from tapewire.tracer.values import Remote


class LateParallel(TraceError):
    """A trace has taken its call for an ordinary one, and has then captured a parallel tensor."""

    device: DeviceSpec | None = None
    """The device of that tensor, inside which another trace would succeed."""


def choose_session(values: Sequence[object], given: Sequence[Session] = ()) -> Session:
    """Return the one session of these values and `given` sessions, or else the default one."""
    found = None
    for x in (*values, *given):
        if type(x) is Remote:
            session = x.session
        elif type(x) is Session:
            session = x
        else:
            continue
        if found is not None and session is not found:
            for channel in (x._channel for x in (found, session) if x and x._channel.lost):
                raise channel.loss()
            raise InvalidValue("these tensors belong to different sessions; move one with .numpy()")
        found = session
    return found or sessions.default()


def choose_device(
    values: Sequence[object], session: Session, device: DeviceSpec | None = None
) -> DeviceSpec:
    """Return the device for a call with these inputs.

    In order of preference, it is `device`, the one in force, a parallel input's, the first
    tensor's, or the session's default.
    """
    device = device or context.device
    first = None
    for x in values:
        if type(x) is Remote:
            first = first or x.device
            if x.device.is_parallel:
                device = device or x.device
                if not device.is_parallel:
                    raise x.device.refusal()
                device.check_count(len(x.device.components))
    return first if device is None and first else session._device(device)


def _parallel_device(x: object) -> DeviceSpec | None:
    value = x._value if isinstance(x, Tensor) else None
    return value.device if type(value) is Remote and value.device.is_parallel else None


def is_parallel(x: object) -> bool:
    return _parallel_device(x) is not None


def implied_device(given: Iterable[object]) -> DeviceSpec | None:
    """The device in force, or else that of the first parallel one of a call's inputs."""
    return context.device or next(filter(None, map(_parallel_device, given)), None)


def component_count(given: Iterable[object]) -> int:
    """The number of components of a call with these arguments and captures."""
    device = implied_device(given)
    return 1 if device is None else len(device.components)


def signature(given: Sequence[object]) -> Hashable:
    """Return a key for all that a trace can learn of where its call runs.

    That is the number of components and which inputs are parallel, or False on a single device.
    """
    count = component_count(given)
    return (count, *map(is_parallel, given)) if count > 1 else False
