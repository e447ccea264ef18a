"""The controllers of `for` and `while`, which run a trip in Python or roll the rest into the def.

A `while` is rolled from the trip at which its condition is first traced. A `for` is rolled if it is
long, or if its bounds are traced. In the first case any failure only means that Python runs it.
"""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Iterator
from types import TracebackType
from typing import Any

from tapewire.errors import TraceError, refusals
from tapewire.flow.bodies import Body, OnlyHostData, Unstable
from tapewire.flow.branches import Branch
from tapewire.flow.iterables import ENDLESS, is_repeatable, items_of
from tapewire.flow.loop_nodes import add_loop
from tapewire.flow.regions import Block
from tapewire.flow.unbound import explanation
from tapewire.pystate.local_arrays import remember_locals
from tapewire.remote.sites import Site
from tapewire.tracer.context import paused
from tapewire.tracer.python_numbers import facts_of
from tapewire.tracer.refusals import first_standing
from tapewire.tracer.rolling import Abandon, Unrolled
from tapewire.tracer.trace import Trace, context

LONG = 64
"""The number of trips, with those of inner loops, from which a `for` is rolled."""
_SHORT = 4  # inside a rolled loop, an innermost loop of more trips than this is rolled too
_MAX_FAILURES = 3  # after which a loop is no longer tried, at one depth


class Loop:
    """The controller of a `while`. Each `with` block is one trip, or one run of the rolled body."""

    def __init__(self, block: Block) -> None:
        assert block.outline is not None
        self._block, self._outline, self._trace = block, block.outline, context.trace
        self._stop = block.variables()[stop] if (stop := self._outline.stop) else None
        self._body: Body | None = None
        self._is_over = False
        self.item: Any = None

    def _stopped(self) -> Any:
        return self._stop is not None and self._stop.get()

    def goes_on(self) -> bool:
        if self._is_over or (stopped := self._stopped()) is True:
            return False
        if stopped is not False and self._body is None:
            self._body = Body(self._block, None, is_optional=False, needs_data=False)
        return True

    def _begin(self, body: Body, trace: Trace) -> Any:
        counter = body.begin()
        trace.shared.flow.loops += 1
        return counter

    def _end(self, body: Body, trace: Trace, error: BaseException | None) -> None:
        trace.shared.flow.loops -= 1
        body.end()
        if refusal := explanation(error):
            raise refusal from None
        if isinstance(error, Exception) and trace.shared.flow.catching:
            raise TraceError(
                f"the body of a traced loop raises {error!r} inside a `try`"
            ) from error

    def __enter__(self) -> None:
        if self._body is not None and self._trace is not None:
            self._begin(self._body, self._trace)

    def __exit__(
        self, kind: object, error: BaseException | None, trail: TracebackType | None
    ) -> bool | None:
        if self._body is not None and self._trace is not None:
            self._end(self._body, self._trace, error)
            if error is None:
                with paused():
                    self._is_over = add_loop(self._body)
                self._trace.shared.flow.trips += LONG
        return None


class ForLoop(Loop):
    """The controller of a `for`."""

    def __init__(self, block: Block, iterable: Any) -> None:
        super().__init__(block)
        self._items = None if self._trace is None else items_of(iterable)
        self._iterator: Iterator[Any] | None = iter(iterable) if self._items is None else None
        self._is_repeatable = is_repeatable(iterable)
        self._done = 0  # the trips that Python has made
        self._guard: Branch | None = None
        self._tries, self._reason = 0, ""
        if self._trace is not None:
            flow = self._trace.shared.flow
            self._key = self._outline, flow.loops
            self._first_nodes = self._nodes = len(self._trace.builder.nodes)
            self._first_trips = self._trips = flow.trips

    def goes_on(self) -> bool:
        while not self._is_over and (stopped := self._stopped()) is not True:
            if self._body is None and not self._starts_rolling():
                if not self._next_item(stopped):
                    break
                return True
            if self._begins_a_run():
                return True
        self._finish()
        return False

    def _next_item(self, stopped: Any) -> bool:
        """Prepare a trip that Python makes. After a traced `break`, it is under a condition."""
        if stopped is not False:
            if not self._is_repeatable or (self._items and self._items.count == ENDLESS):
                raise TraceError(
                    "a traced condition ends this loop, so it is unknown how many items it takes "
                    f"from its iterator; loop over a range or a list. {self._reason}"
                )
            self._guard = Branch(stopped ^ True, [self._guarded()] * 2)
        if self._items is None:
            assert self._iterator is not None
            self.item = next(self._iterator, self)
        else:
            self.item = self._items.at(self._done) if self._done < self._items.count else self
        self._done += self.item is not self
        return self.item is not self

    def _guarded(self) -> Block:
        """The body as the true side of an `if` on whether the loop goes on."""
        at_start, after = (x - {self._outline.stop} for x in self._outline.dead)
        outline = dataclasses.replace(self._outline, dead=(at_start & after, after))
        return self._block._replace(outline=outline)

    def _starts_rolling(self) -> bool:
        trace, items = self._trace, self._items
        if trace is None or items is None:
            return False
        flow, nodes = trace.shared.flow, len(trace.builder.nodes)
        if self._done and flow.trips == self._trips:
            flow.trips += 1  # the last trip ran no inner loop
        self._trips, has_added_nodes, self._nodes = flow.trips, nodes > self._nodes, nodes
        if type(items.count) is not int:
            if facts_of(items.count).high <= 0:
                self._is_over = True
            self._body = Body(self._block, items.count, is_optional=False, needs_data=False)
            return True
        left, failures = items.count - self._done, flow.failures.get(self._key)
        if not flow.may_roll or left < 2 or self._tries >= _MAX_FAILURES:
            return False
        if failures is not None and (not has_added_nodes or failures >= _MAX_FAILURES):
            return False
        each = (flow.trips - self._first_trips) / self._done if self._done else 1
        is_long = items.count * each >= LONG or (flow.loops > 0 and left > _SHORT)
        self._is_a_guess = not is_long and not flow.loops
        if not is_long and not (self._outline.has_loops and not self._done):
            return False
        self._undo = _Checkpoint(trace)
        try:
            self._body = Body(self._block, left, is_optional=True, needs_data=not has_added_nodes)
        except TraceError as error:
            self._give_up(error)
        return self._body is not None

    def _begins_a_run(self) -> bool:
        body, trace, items = self._body, self._trace, self._items
        assert body is not None and trace is not None and items is not None
        if self._is_over:
            return False
        trace.shared.flow.trips = self._trips
        try:
            counter = self._begin(body, trace)
        except TraceError as error:
            if type(items.count) is not int:
                raise
            self._give_up(error)
            return False
        try:
            self.item = items.at(counter + self._done if self._done else counter)
        except BaseException as error:
            if not self.__exit__(None, error, None):
                raise
            return False
        return True

    def __enter__(self) -> None:
        if self._guard is not None:
            self._guard.__enter__()

    def __exit__(
        self, kind: object, error: BaseException | None, trail: TracebackType | None
    ) -> bool | None:
        if (guard := self._guard) is not None:
            self._guard = None
            if not guard.__exit__(kind, error, trail):
                return False
            with guard:
                return True
        if self._body is None or self._trace is None or self._items is None:
            return False
        if type(self._items.count) is not int:
            return super().__exit__(kind, error, trail)
        try:
            self._end(self._body, self._trace, error)
            if error is None:
                with paused():
                    self._conclude(self._body, self._trace, self._items.count - self._done)
                return False
        except Exception as refusal:
            error = refusal
        if not isinstance(error, Exception | Abandon):
            return False
        self._give_up(error)
        return True

    def _conclude(self, body: Body, trace: Trace, count: int) -> None:
        """Add the loop, unless its body has to be traced again or it should not be rolled."""
        flow = trace.shared.flow
        if (caught := first_standing(self._undo.refusals_since(), trace.shared.home)) is not None:
            raise caught
        trips = count * max(flow.trips - self._trips, 1)
        if self._is_a_guess and trips < LONG:
            raise OnlyHostData("the loop is short")
        if add_loop(body):
            self._is_over = True
            flow.rolled_trips += count if self._stop is None else 1
            flow.trips, self._reason = self._trips + trips, ""

    def _give_up(self, error: BaseException) -> None:
        """Undo an attempt at rolling. Python makes the next trip, and then there may be another."""
        assert self._trace is not None
        flow = self._trace.shared.flow
        sys.setprofile(context.observer)  # Python drops a hook that has raised
        self._undo.restore()
        self._body, flow.trips = None, self._trips
        self._nodes = len(self._trace.builder.nodes)
        flow.failures.setdefault(self._key, 0)
        if type(error) is not OnlyHostData:
            self._tries += 1
            self._reason = str(error).partition("\n")[0] or type(error).__name__
            flow.failures[self._key] += type(error) is not Unstable or self._tries == _MAX_FAILURES
            flow.reasons[self._key] = self._reason

    def _finish(self) -> None:
        trace, self._iterator, self.item = self._trace, None, None
        if trace is not None and self._block.code is not None and not self._is_over:
            flow = trace.shared.flow
            if flow.trips - self._first_trips >= LONG and self._items is not None:
                site = Site(self._block.code.co_filename, self._outline.line)
                nodes = len(trace.builder.nodes) - self._first_nodes
                flow.unrolled.append(Unrolled(site, flow.reasons.get(self._key, ""), nodes))


class _Checkpoint:
    """The parts of a trace's state that an abandoned attempt must leave as they were."""

    def __init__(self, trace: Trace) -> None:
        self._flow = flow = trace.shared.flow
        self._restore_locals = remember_locals(trace)
        self._lists: list[Any] = [flow.assumptions, flow.unrolled, []]
        if refusals.made is not None:
            self._lists[-1] = refusals.made
        self._lengths = [*map(len, self._lists)]
        self._rolled_trips = flow.rolled_trips

    def refusals_since(self) -> list[TraceError]:
        return self._lists[-1][self._lengths[-1] :]  # type: ignore[no-any-return]

    def restore(self) -> None:
        self._restore_locals()
        self._flow.rolled_trips = self._rolled_trips
        for items, length in zip(self._lists, self._lengths, strict=True):
            del items[length:]
