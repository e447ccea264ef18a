"""An `if` or a conditional expression on a traced value, as a `cond` node."""

from __future__ import annotations

import dis
import operator
import traceback
from collections.abc import Callable, Sequence
from types import TracebackType
from typing import Any

import numpy as np

from tapewire import errors, tree
from tapewire.errors import TraceError
from tapewire.flow import joins
from tapewire.flow.joins import Kind, Memory
from tapewire.flow.regions import Block, Place, Region, nested_in, unbind
from tapewire.flow.unbound import explanation
from tapewire.pystate.holders import MISSING
from tapewire.pystate.local_arrays import TraceLocalArray
from tapewire.remote.sites import Site
from tapewire.syntax import UNSET, original_of
from tapewire.syntax.outline import PREFIX, RESULT
from tapewire.tracer import formulas
from tapewire.tracer.context import entered, paused
from tapewire.tracer.nesting import Captures, close
from tapewire.tracer.primitives import current, tensor
from tapewire.tracer.python_numbers import (
    PythonNumber,
    check,
    computed,
    either,
    facts_of,
    formula_of,
    selected,
)
from tapewire.tracer.rolling import Rolling
from tapewire.tracer.scalars import kind_of
from tapewire.tracer.sizes import Weak
from tapewire.tracer.tensor import Tensor
from tapewire.tracer.trace import Trace
from tapewire.tracer.values import Traced

_ROLE = "code under a traced condition"
_ERRORS: dict[type, type[errors.Error]] = {
    AssertionError: errors.FailedAssertion,
    np.linalg.LinAlgError: errors.LinAlgFailure,
    ValueError: errors.InvalidValue,
    TypeError: errors.InvalidType,
    IndexError: errors.InvalidIndex,
    OverflowError: errors.OutOfRange,
    ZeroDivisionError: errors.ZeroDivision,
    RuntimeError: errors.RaisedError,
}
"""The error with which a call fails, by the exception that the function raises."""
_MAX_MESSAGE = 1000


def _is_raised_on_purpose(trail: TracebackType | None) -> bool:
    """Whether an exception comes from a `raise` or an `assert` in the user's own code."""
    while trail is not None and trail.tb_next is not None:
        trail = trail.tb_next
    if trail is None or original_of(code := trail.tb_frame.f_code) is None:
        return False
    return dis.opname[code.co_code[trail.tb_lasti]] == "RAISE_VARARGS"


def _is_outside(leaf: Any, outer: Trace) -> bool:
    """Whether a leaf of a side can be used as it is after the `if`."""
    if type(leaf) is TraceLocalArray:
        return leaf._memory.trace is None or outer.sees(leaf._memory.trace)
    array = leaf._tensor if isinstance(leaf, Weak) else leaf
    if not isinstance(array, Tensor):
        return joins.kind(leaf) is None or type(leaf) is not np.ndarray
    return type(array._value) is not Traced or outer.sees(array._value.trace)


class _Output:
    """A leaf that the `cond` gives. `sides` has each side's, or `UNSET` where nothing reads it."""

    def __init__(self, kind: Kind, sides: Sequence[Any]) -> None:
        self.kind, self.sides = kind, sides
        self.value: Any = None


class _Merge:
    """The values that follow an `if`, and the node that gives them."""

    def __init__(self, flag: PythonNumber, regions: Sequence[Region]) -> None:
        self._flag, self._regions, self._outer = flag, regions, current()
        self._is_exact = flag._formula is not None and self._outer.rolling is not Rolling.NO
        """Whether an unrolled loop would know the condition, and so every type."""
        self._outputs: dict[tuple[int, int], _Output] = {}
        self._containers: set[int] = set()

    def _leaf(self, a: Any, b: Any) -> Any:
        """Merge two leaves, or return `MISSING` if they cannot be."""
        if joins.are_equal(a, b):
            return a
        kinds = []
        for leaf, region in zip((a, b), self._regions, strict=True):
            with entered(region.trace):
                kinds += [] if leaf is UNSET else [joins.kind(leaf)]
        is_outside = _is_outside(a, self._outer) and _is_outside(b, self._outer)
        if len(kinds) == 1 and is_outside:
            return b if a is UNSET else a
        kind = joins.common(kinds[0], kinds[-1])
        if kind is None or (self._is_exact and len({x and x[:2] for x in kinds}) > 1):
            return MISSING
        if kind.python is bool and {id(a), id(b)} == {id(True), id(False)}:
            return self._flag if a else computed(operator.xor, self._flag, True)
        if is_outside and not kind.may_be_numpy and kind_of(a) is kind_of(b) is not None:
            return selected(self._flag, a, b)
        return self._outputs.setdefault((id(a), id(b)), _Output(kind, (a, b)))

    def plan(self, a: Any, b: Any, label: str) -> Callable[[], Any]:
        """Plan the merging of two values, and return a function that gives it after `emit`."""
        if a is b:
            return lambda: a
        (first, structure), (second, other) = joins.split(a), joins.split(b)
        if a is UNSET:
            first, structure = [UNSET] * len(second), other
        elif b is UNSET:
            second, other = [UNSET] * len(first), structure
        leaves = [*map(self._leaf, first, second)] if structure == other else [MISSING]
        if any(x is MISSING for x in leaves):
            raise TraceError(
                f"{label} is {joins.shown(a)} if this condition is true, and {joins.shown(b)} "
                "if not. It is known only when the function runs, so they must have one type"
            )
        found = {id(x) for value in (a, b) for x in joins.containers(value)}
        older = [*(x.reach.seen for x in self._regions), self._containers]
        is_shared = any(key in group for key in found for group in older)
        self._containers |= found

        def merged() -> Any:
            value = tree.unflatten(
                structure, [x.value if type(x) is _Output else x for x in leaves]
            )
            if is_shared:
                joins.assume_unchanged([a, b, value], label.strip("`"))
            return value

        return merged

    def _number(self, result: Tensor, output: _Output) -> Any:
        kind = output.kind.python
        assert kind is not None
        if output.kind.may_be_numpy:
            return joins.as_number(result, output.kind, None, None)
        sides = [kind() if x is UNSET else x for x in output.sides]
        facts = either(facts_of(sides[0]), facts_of(sides[1]), self._flag._facts)
        yes, no = (formulas.applied(kind, formula_of(x)) for x in sides)
        known = None if kind is complex else facts._replace(form=None) if kind is float else facts
        return PythonNumber(result, known, formulas.chosen(self._flag._formula, yes, no))

    def emit(self) -> None:
        outputs, traces = [*self._outputs.values()], [x.trace for x in self._regions]
        sides = []
        for i, trace in enumerate(traces):
            with entered(trace):
                leaves = [(x.sides[i], x.kind) for x in outputs]
                sides.append(
                    [joins.filler(k) if x is UNSET else joins.as_tensor(x, k) for x, k in leaves]
                )
        names = [[*map(trace.name, side)] for trace, side in zip(traces, sides, strict=True)]
        captures = Captures(traces, names)
        if not outputs and not captures.changed:
            return
        inputs = [*captures.read, *captures.changed]
        if_true, if_false = (
            close(trace, inputs, [*results, *captures.finals(trace)])
            for trace, results in zip(traces, names, strict=True)
        )
        graphs = {"if_true": if_true, "if_false": if_false}
        results = self._outer.add("cond", [tensor(self._flag), *inputs], graphs)
        captures.store(results[len(outputs) :])
        arrays = []
        for output, result, yes, no in zip(outputs, results, *sides, strict=False):
            if output.kind.python:
                output.value = self._number(result, output)
            else:
                output.value = joins.finished(result, output.kind)
                arrays.append(
                    (result, output.kind, Memory().add(traces[0], yes).add(traces[1], no))
                )
        joins.link(arrays)


class Branch:
    """The controller of an `if` on a traced value. Each `with` block traces one side."""

    def __init__(self, flag: PythonNumber, blocks: Sequence[Block]) -> None:
        self._flag, self._blocks = flag, blocks
        self._regions: list[Region] = []
        self._has_raised = [False, False]
        self.results = [UNSET, UNSET]
        """The value of each side of a conditional expression."""
        self.result: Any = None
        self.runs_true_side = self.runs_false_side = True

    def __enter__(self) -> None:
        self._regions.append(Region(self._blocks[len(self._regions)], nested_in(current())))
        self._regions[-1].open()

    def __exit__(
        self, kind: object, error: BaseException | None, trail: TracebackType | None
    ) -> bool:
        region = self._regions[-1]
        region.close()
        if error is not None and not self._becomes_a_check(error, trail):
            return False
        region.check(_ROLE)
        if region.appended:
            raise TraceError(
                f"{_ROLE} appends to `{region.appended[0][2]}`, whose length would be known only "
                "when the function runs; store into an array of a fixed size, and keep a count"
            )
        if len(self._regions) == 2:
            with paused():
                self._merge()
        return True

    def _becomes_a_check(self, error: BaseException, trail: TracebackType | None) -> bool:
        """Make the call fail with a side's exception if that side runs, or let it propagate."""
        trace = self._regions[-1].trace
        if refusal := explanation(error):
            raise refusal from None
        if not isinstance(error, Exception) or isinstance(error, TraceError):
            return False
        if trace.shared.flow.catching:
            raise TraceError(
                f"{_ROLE} raises {type(error).__name__} inside a `try`, which cannot catch what "
                "happens when the function runs; test the condition instead"
            ) from error
        is_known_if_unrolled = self._flag._formula is not None and trace.rolling is not Rolling.NO
        if is_known_if_unrolled or any(self._has_raised) or not _is_raised_on_purpose(trail):
            return False
        name = "" if type(error) in _ERRORS else f"{type(error).__name__}: "
        found = (x for base, x in _ERRORS.items() if isinstance(error, base))
        message = (name + str(error))[:_MAX_MESSAGE] or "this assertion does not hold"
        with entered(trace):
            check(False, next(found, errors.RaisedError), message)
        frame, line = [*traceback.walk_tb(trail)][-1]
        for node in trace.builder.nodes[-2:]:
            trace.sites[node.origin] = Site(frame.f_code.co_filename, line)
        self._has_raised[len(self._regions) - 1] = True
        return True

    def _values(self, place: Place) -> list[Any]:
        """A place's value after each side, or `UNSET` where nothing will read it."""
        outline, values = self._blocks[0].outline, []
        for i, region in enumerate(self._regions):
            is_dead = self._has_raised[i] or (outline is not None and place.name in outline.dead[i])
            values.append(UNSET if is_dead else region.assigned.get(place, place.get()))
        return values

    def _merge(self) -> None:
        outer, outline = current(), self._blocks[0].outline
        merge, planned, unbound = _Merge(self._flag, self._regions), [], []
        for place in {**self._regions[0].assigned, **self._regions[1].assigned}:
            a, b = self._values(place)
            if (
                place.name != RESULT
                and all(x is UNSET or x is MISSING for x in (a, b))
                and place.name
            ):
                unbound.append(place)
            elif a is not MISSING and b is not MISSING:
                label = "the result" if place.name == RESULT else f"`{place.label}`"
                planned.append((place, merge.plan(a, b, label)))
            elif place.name.startswith(PREFIX) or (place.name and outer.rolling is Rolling.NO):
                unbound.append(place)
            else:
                raise TraceError(
                    f"`{place.label}` exists after only one side of this traced condition; "
                    "give it a value of the same type before that"
                )
        result = merge.plan(self.results[0], self.results[1], "this expression")
        merge.emit()
        self.result = result()
        for place, merged in planned:
            place.put(merged())
        for place in unbound:
            unbind(place, outer, outline.line if outline else 0)


def chosen(flag: PythonNumber, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Any:
    """The value of a conditional expression on a traced value."""
    branch = Branch(flag, [Block(if_true), Block(if_false)])
    for i, side in enumerate((if_true, if_false)):
        with branch:
            branch.results[i] = side()
    return branch.result
