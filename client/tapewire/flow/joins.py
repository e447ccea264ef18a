"""Making one traced value of the several that a variable may have after an `if` or in a loop.

A value is a tree. Its leaves must agree in *kind*: a Python number's type, or an array's. A Python
number may meet a NumPy scalar, and then takes its dtype. Any other leaf must be the same object.
"""

from __future__ import annotations

import builtins
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from tapewire import tree
from tapewire.errors import TraceError, quote
from tapewire.ir import dtypes
from tapewire.ir.dtypes import DType
from tapewire.ir.types import TensorType
from tapewire.numpy_api.ragged import Ragged
from tapewire.pystate.guards import ArrayGuard
from tapewire.pystate.local_arrays import TraceLocalArray
from tapewire.tracer import views
from tapewire.tracer.formulas import Formula
from tapewire.tracer.intervals import Facts
from tapewire.tracer.keys import static_key
from tapewire.tracer.layouts import is_contiguous, owners
from tapewire.tracer.primitives import broadcast, common_dtype, current, full, shapes_agree, tensor
from tapewire.tracer.python_numbers import PythonNumber, facts_of
from tapewire.tracer.scalars import kind_of
from tapewire.tracer.sources import Capture
from tapewire.tracer.tensor import Tensor
from tapewire.tracer.trace import Trace

_WIDTHS = [bool, int, float, complex]
OUTSIDE = (
    "a traced value cannot be stored in an ndarray from outside the function, which a traced "
    "index, an `if` or a loop has chosen; write to a .copy() of it"
)
_ZERO_DIM = "an `if` or a loop may leave a 0-d ndarray or a scalar here; write `a = a + b`"


class Kind(NamedTuple):
    """The type of a leaf that can be traced."""

    type: TensorType
    python: builtins.type | None = None
    """The type of a Python number, or None for an array or a NumPy scalar."""
    is_dense: bool = True
    is_zero_dim: bool = False
    """Whether it may be a 0-d ndarray, which `+=` changes in place."""
    may_be_numpy: bool = False
    """For a Python bool, whether it is a `np.bool_` on some paths."""

    def __str__(self) -> str:
        return f"a Python {self.python.__name__}" if self.python else str(self.type)


def split(value: Any) -> tuple[list[Any], tree.Structure]:
    return tree.flatten(value, resolves=False)


def kind(leaf: Any) -> Kind | None:
    if (python := kind_of(leaf)) is not None:
        is_mixed = type(leaf) is PythonNumber and leaf._may_be_numpy
        return Kind(TensorType(dtypes.of(python), ()), python, may_be_numpy=is_mixed)
    if type(leaf) is Ragged:
        leaf._resolve()
    if isinstance(leaf, Tensor):
        is_zero_dim = not leaf.ndim and not current().is_scalar(leaf)
        return Kind(leaf._type, None, leaf.ndim < 2 or is_contiguous(leaf), is_zero_dim)
    array = leaf._array if type(leaf) is TraceLocalArray else leaf
    if (type(array) is np.ndarray or isinstance(array, np.generic)) and array.dtype in dtypes.NAME:
        is_zero_dim = type(array) is np.ndarray and not array.ndim
        return Kind(
            TensorType(array.dtype, array.shape), None, array.flags.c_contiguous, is_zero_dim
        )
    return None


def are_equal(a: Any, b: Any) -> bool:
    """Whether two leaves are one object, or equal values that cannot be changed."""
    is_value = type(a) is type(b) and (
        type(a) in (*_WIDTHS, str, bytes) or isinstance(a, np.generic)
    )
    return a is b or (is_value and static_key(a) == static_key(b))


def common(a: Kind | None, b: Kind | None) -> Kind | None:
    """The kind that can stand for both, or None if there is none."""
    if a is None or b is None:
        return None
    if a.python and b.python:
        return max(a, b, key=lambda x: (_WIDTHS.index(x.python), x.may_be_numpy))  # type: ignore[arg-type]
    if a.python or b.python:
        number, array = (a, b) if a.python else (b, a)
        dtype = array.type.dtype
        if number.python is bool and array.type == number.type and not array.is_zero_dim:
            return number._replace(may_be_numpy=True)
        is_narrow = dtype.kind == "u" or (dtype.kind == "i" and dtype.itemsize < 4)  # it may wrap
        fits = number.python is not None and common_dtype(array.type, number.python()) == dtype
        return array if fits and not array.type.shape and not is_narrow else None
    if a.type.dtype != b.type.dtype or not shapes_agree(a.type.shape, b.type.shape):
        return None
    return Kind(a.type, None, a.is_dense and b.is_dense, a.is_zero_dim or b.is_zero_dim)


def shown(value: Any) -> str:
    """A value's type, for an error."""
    return str(kind(value) or quote(tree.map(lambda x: _Text(kind(x) or x), value)))


class _Text(str):
    __repr__ = str.__str__


def from_outside(array: np.ndarray[Any, Any]) -> Tensor:
    """An ndarray that the trace does not own, as a tensor that refuses to be written to."""
    result = Tensor._of(current().constant(array)._current_value(), array.flags.c_contiguous)
    views.may_alias(result, [], OUTSIDE)
    message = (
        "the function changes an ndarray after a traced index, an `if` or a loop has chosen from "
        "it; make that array with np.array inside the function, or pass it as an argument"
    )
    current().shared.flow.assumptions.append((ArrayGuard(array, "").holds, message))
    return result


def _survives(number: Any, dtype: DType) -> bool:
    """Whether a NumPy scalar of this dtype computes as the Python number does, to rounding."""
    if dtype.kind == "i":
        return dtype.itemsize == 8 or facts_of(number).lies_within(-1, 1)
    if type(number) not in (int, float) or not dtypes.is_inexact(dtype) or not number:
        return True
    limits = dtypes.finfo(dtype)
    is_special = not math.isfinite(number) or limits.bits == 64
    return is_special or float(limits.tiny) <= abs(number) <= float(limits.max)


def as_number(value: Tensor, goal: Kind, facts: Facts | None, formula: Formula | None) -> Any:
    """A Python number that stands for one of several."""
    number = PythonNumber(value, facts, None if goal.may_be_numpy else formula)
    number._may_be_numpy = goal.may_be_numpy
    return number


def as_tensor(leaf: Any, goal: Kind) -> Tensor:
    """A leaf as a tensor of the current trace, which has the leaf's memory if it is an array."""
    if type(leaf) is TraceLocalArray:
        leaf = leaf._view() if leaf._memory.is_ours() else leaf._array
    if type(leaf) is np.ndarray:
        leaf = from_outside(leaf)
    if kind_of(leaf) and goal.python is None and not _survives(leaf, goal.type.dtype):
        raise TraceError(
            f"{quote(leaf)} may be the value of a variable that is otherwise {goal}, which cannot "
            "stand for it; cast one of them"
        )
    return current().local(broadcast(tensor(leaf, goal.type.dtype), goal.type.shape))


def filler(goal: Kind) -> Tensor:
    """A value for a variable on a path on which nothing reads it."""
    return full(goal.type.shape, 0, goal.type.dtype)


def finished(result: Tensor, goal: Kind) -> Tensor:
    """Note what is known of a tensor that stands for one of several."""
    trace = current()
    result._dense = goal.is_dense
    trace.merged.add(trace.name(result))
    trace.shared.flow.merged[id(result)] = result
    if goal.is_zero_dim:
        trace.zero_dim[id(result)] = result
    return result


class Memory:
    """The memory that an array of a nested trace may be in."""

    def __init__(self) -> None:
        self.outer: dict[int, Tensor] = {}
        """By id, tensors of the trace around it."""
        self.inner: dict[int, Tensor] = {}
        """By id, its own tensors that own memory: a loop's parameters, and new arrays."""
        self.refusal: str | None = None

    def add(self, trace: Trace, array: Tensor) -> Memory:
        captured = {id(x.tensor): x.source for x in trace.shadows.values()}
        for key, owner in owners(array).items():
            self.refusal = self.refusal or views.refusal_of(owner)
            if type(source := captured.get(key)) is Capture:
                self.add_outer(source.tensor)
            else:
                self.inner[key] = owner
        return self

    def add_outer(self, array: Tensor) -> None:
        for key, owner in owners(current().local(array)).items():
            self.outer[key], self.refusal = owner, self.refusal or views.refusal_of(owner)

    def absorb(self, other: Memory) -> None:
        self.outer |= other.outer
        self.inner |= other.inner
        self.refusal = self.refusal or other.refusal


def link(results: Sequence[tuple[Tensor, Kind, Memory]]) -> None:
    """Make each result a possible view of the outer arrays and earlier results that it may be."""
    for i, (result, goal, memory) in enumerate(results):
        if goal.is_zero_dim or result.ndim:
            inner = memory.inner.keys()
            earlier = [x for x, _, other in results[:i] if not inner.isdisjoint(other.inner)]
            bases = [*memory.outer.values(), *earlier]
            views.may_alias(result, bases, _ZERO_DIM if goal.is_zero_dim else memory.refusal)


def containers(value: Any) -> Iterator[Any]:
    """The containers in a tree that can be changed."""
    if children := tree.children(value):
        if not isinstance(value, tuple):
            yield value
        for child in children.values():
            yield from containers(child)


def snapshot(values: Iterable[Any]) -> Any:
    """Return a function that tells whether the containers in these trees are still as they are."""
    contents = [(x, tree.children(x) or {}) for value in values for x in containers(value)]

    def holds() -> bool:
        pairs = [(tree.children(x) or {}, then) for x, then in contents]
        return all([*a] == [*b] and all(a[key] is b[key] for key in a) for a, b in pairs)

    return holds


def assume_unchanged(values: Iterable[Any], label: str) -> None:
    """Refuse the trace in the end if it changes a container that a new one may stand for."""
    message = (
        f"the function changes a container after an `if` or a loop has chosen `{label}`, which may "
        "or may not be that container; assign a copy of it there"
    )
    current().shared.flow.assumptions.append((snapshot(values), message))
