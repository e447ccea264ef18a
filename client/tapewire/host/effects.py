"""What to do about Python state that a function changed while it was traced."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

from tapewire.errors import TraceError
from tapewire.host.guards import ArrayGuard, Check, Guard, Spent
from tapewire.host.interception import intercepting
from tapewire.host.reach import Reach


def lasting(before: Reach, after: Reach) -> list[Check]:
    """The checks for later calls.

    If the function changed what it also computes with, the trace serves this call alone, so that
    Python runs again each time. A log or a count of traces is left unchecked.
    """
    _refuse_draws(before)
    ignored: set[Any] = set()
    for place, old in before.checks.items():
        if not old.holds() and not old.was_empty:
            if _matters(old, before):
                return [Spent(old.label)]
            ignored.add(place)
    grown = {holder for _, holder, slot in ignored if slot is None}
    return [
        check
        for place, check in after.checks.items()
        if place not in ignored
        and (place in before.checks or not (place[1] in grown and check.is_element))
    ]


def _refuse_draws(before: Reach) -> None:
    for label, has_moved in before.generators:
        if has_moved():
            raise TraceError(
                f"the function draws from `{label}`, and would repeat those numbers on every call; "
                "draw from a tw.random.Generator, or pass the numbers in"
            )


def _matters(check: Guard | ArrayGuard, state: Reach) -> bool:
    if isinstance(check, Guard) and check.has_grown():
        return False
    name = re.findall(r"\w+", re.sub(r"\[.*?\]", "", check.label))[-1:]
    return not state.consulted.isdisjoint(name)


def confined(f: Callable[..., Any], role: str) -> Callable[..., Any]:
    """`f`, for a branch or a body: Python runs it once, however often the server will."""

    def checked(*args: Any) -> Any:
        state = Reach(f, ())
        with intercepting(state.globals):
            result = f(*args)
        _refuse_draws(state)
        for check in state.checks.values():
            is_count = not _matters(check, state) and not getattr(check, "was_tensor", False)
            if not is_count and not check.was_empty and not check.holds():
                raise TraceError(
                    f"{role} changes `{check.label}`, which Python would do once, while tracing; "
                    "return the new value, or change a tensor or a variable in place"
                )
        return result

    return checked
