"""`tw.vmap` in a trace: the function is traced for one row, and becomes a `vmap` node."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tapewire import tree
from tapewire.errors import InvalidAxis, InvalidType, InvalidValue, TraceError, quote
from tapewire.flow import callee
from tapewire.ir.dims import Dim
from tapewire.ir.trait_table import SOURCES
from tapewire.ir.types import TensorType
from tapewire.pystate.bodies import forbid_side_effects
from tapewire.tracer import views
from tapewire.tracer.context import entered
from tapewire.tracer.nested_values import is_numeric
from tapewire.tracer.nesting import Captures, close, parameter
from tapewire.tracer.primitives import agree, broadcast, conform, current, shape, tensor, transpose
from tapewire.tracer.settings import is_setting
from tapewire.tracer.taint import tainted
from tapewire.tracer.tensor import Tensor
from tapewire.tracer.trace import Trace, identity

_ROLE = "the function of tw.vmap"


class _Leaf(NamedTuple):
    """A leaf of the arguments or of the result, with its axis, which is None if it has no rows."""

    value: Any
    axis: int | None
    path: str

    def axis_among(self, rank: int, setting: str) -> int:
        """The axis as a position among `rank` axes."""
        assert self.axis is not None
        if not -rank <= self.axis < rank:
            hint = "None is for a value that all rows share"
            if setting == "in_axes" and not rank and self.path.count(".") > 1:
                hint += ", and a list is a tree of arguments, so map over np.array(...) of it"
            raise InvalidAxis(
                f"{setting} has axis {self.axis} for {self.path}, which has {rank} axes; {hint}"
            )
        return self.axis % rank


def _leaves(axes: Any, value: Any, path: str, setting: str) -> list[_Leaf]:
    """Match `axes`, the setting of that name, with a tree. One axis serves a whole subtree."""
    own = None if axes is None else tree.children(axes)
    if own is None:
        if isinstance(axes, bool) or not (axes is None or hasattr(axes, "__index__")):
            raise InvalidType(f"{setting} holds ints and None, not {quote(axes)}")
        axis = None if axes is None else operator.index(axes)
        leaves, structure = tree.flatten(value)
        pairs = [*zip(leaves, tree.paths(structure, path), strict=True)]
        for x, where in pairs:
            if axis is not None and not is_numeric(x) and not is_setting(x):
                raise InvalidType(
                    f"{where} is of the class {type(x).__name__}, which has no rows; give it None "
                    f"in {setting}, or make its class a tree with tw.tree.register"
                )
        return [_Leaf(x, axis if is_numeric(x) else None, where) for x, where in pairs]
    parts = tree.children(value) or {}
    if (
        isinstance(axes, tuple | list)
        and isinstance(value, tuple | list)
        and len(own) == len(parts)
    ):
        own = dict(zip(parts, own.values(), strict=True))
    if own.keys() != parts.keys() or tree.children(value) is None:
        has = f"the parts {[*parts]}" if parts else "no parts"
        raise InvalidValue(f"{setting} has the parts {[*own]} for {path}, which has {has}")
    return [x for k, part in parts.items() for x in _leaves(own[k], part, f"{path}.{k}", setting)]


def _moved(x: Tensor, source: int, target: int) -> Tensor:
    axes = [axis for axis in range(x.ndim) if axis != source]
    axes.insert(target, source)
    return transpose(x, axes)


def _stacks(leaves: Sequence[_Leaf]) -> tuple[dict[int, Tensor], Dim]:
    """By position, the mapped arguments with their rows along axis 0; and the number of rows."""
    found = {}
    for i, leaf in enumerate(leaves):
        if leaf.axis is not None:
            x = tensor(leaf.value)
            found[i] = _moved(x, leaf.axis_among(x.ndim, "in_axes"), 0)
    if not found:
        raise InvalidValue("tw.vmap needs an array to map over, and in_axes names none")
    size = shape(next(iter(found.values())))[0]
    for x in found.values():
        if (common := agree(size, shape(x)[0])) is None:
            sizes = ", ".join(f"{leaves[i].path} has {shape(y)[0]}" for i, y in found.items())
            raise InvalidValue(f"tw.vmap needs the same number of rows in each argument: {sizes}")
        size = common
    return {i: conform(x, 0, size) for i, x in found.items()}, size


def _for_one_row(x: Any) -> Any:
    """An argument that is not mapped, as a row gets it: an array is copied."""
    if isinstance(x, Tensor):
        return x if x._is_variable else x.copy()
    return tensor(x) if isinstance(x, np.ndarray) else x


def _rows_of_state(state: Tensor, size: Dim) -> Tensor:
    """Each row's own copy of an outer tensor that the function changes, if it may change that."""
    shared = current().shared
    if state is shared.token:
        return broadcast(state, (size,))
    if (split := shared.generators.get(identity(state))) is not None:
        return split(size)
    what = "an array from outside it in place"
    if state._is_variable:
        what = f"the variable {quote(state.name)}" if state.name else "a variable"
    raise TraceError(
        f"{_ROLE} changes {what}, and every row would write its own value; "
        "return that value, and combine the rows outside"
    )


def mapped(
    f: Callable[..., Any], in_axes: Any, out_axes: Any, args: tuple[Any, ...], kwargs: Any
) -> Any:
    """Add a `vmap` node of `f` to the current trace, and return its results."""
    outer = current()
    given = _leaves(in_axes, args, "args", "in_axes") + _leaves(0, kwargs, "kwargs", "in_axes")
    stacks, size = _stacks(given)
    with entered(trace := Trace(outer)):
        rows = {i: parameter(trace, TensorType(x.dtype, shape(x)[1:])) for i, x in stacks.items()}
        structure = tree.flatten((args, kwargs))[1]

        def run() -> Any:
            own = [_for_one_row(rows[i][0] if i in rows else x.value) for i, x in enumerate(given)]
            positional, named = tree.unflatten(structure, own)
            return callee(f)(*positional, **named)

        run.__name__ = getattr(f, "__name__", type(f).__name__)  # errors name state by it
        result = forbid_side_effects(run, _ROLE, may_log=False)()
        nesting = tree.flatten(result)[1]
        leaves = _leaves(out_axes, result, "result", "out_axes")
        outputs = {
            i: trace.name(tensor(x.value))
            for i, x in sorted(enumerate(leaves), key=lambda pair: pair[1].axis is not None)
            if is_numeric(x.value)
            and not (x.axis is None and isinstance(x.value, int | float | complex))
        }
    captures = Captures([trace], [[*outputs.values()]])
    parameters = [name for _, name in rows.values()]
    shared = [i for i in outputs if leaves[i].axis is None]
    if shared:
        states = [trace.shadows[identity(x)].input for x in captures.changed]
        varying = tainted(trace.builder.nodes, [*parameters, *states], SOURCES)
        for i in (i for i in shared if outputs[i] in varying):
            raise InvalidValue(f"out_axes has None for {leaves[i].path}, which may differ by row")

    xs = [*(_rows_of_state(x, size) for x in captures.changed), *stacks.values()]
    # The effect token leaves with the results, so that prints and assertions are not dead code.
    tokens = [x for x in captures.changed if x is trace.shared.token]
    inputs: list[Tensor | str] = [*captures.read, *captures.changed, *parameters]
    body = close(trace, inputs, [*outputs.values(), *map(trace.name, tokens)])
    attrs = {"body": body, "captures": len(captures.read), "length": size, "shared": len(shared)}
    made = outer.add("vmap", [*captures.read, *xs], attrs)
    for token in tokens:
        views.write(token, np.logical_or(token, made.pop().any()))

    values = [x.value for x in leaves]
    for i, y in zip(outputs, made, strict=True):
        values[i] = y if i in shared else _moved(y, 0, leaves[i].axis_among(y.ndim, "out_axes"))
    return tree.unflatten(nesting, values)
