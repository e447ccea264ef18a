"""What to do about Python state that a function changed while it was traced."""

from __future__ import annotations

import re
from typing import Any

from tapewire.errors import TraceError
from tapewire.tracing.guards import ArrayGuard, Check, Guard, Spent
from tapewire.tracing.reach import Reach


def lasting(before: Reach, after: Reach) -> list[Check]:
    """The checks for later calls.

    If the function changed what it also computes with, the trace serves this call alone, so that
    Python runs again each time. A log or a count of traces is left unchecked.
    """
    for label, has_moved in before.generators:
        if has_moved():
            raise TraceError(
                f"the function draws from `{label}`, and would repeat those numbers on every call; "
                "draw from a tw.random.Generator, or pass the numbers in"
            )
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


def _matters(check: Guard | ArrayGuard, state: Reach) -> bool:
    if isinstance(check, Guard) and check.has_grown():
        return False
    name = re.findall(r"\w+", re.sub(r"\[.*?\]", "", check.label))[-1:]
    return not state.consulted.isdisjoint(name)
