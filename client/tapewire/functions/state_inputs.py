"""Python's state as inputs of a def: the attributes, items and cells whose values keep changing.

A function's first trace builds all state in. Once a slot has been seen to change, later traces take
the tensors, arrays and numbers in it as inputs, much as they take arguments.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tapewire import tree
from tapewire.functions.arguments import Same
from tapewire.ir.dtypes import NAME, HostArray
from tapewire.lru import Lru
from tapewire.pystate import holders
from tapewire.pystate.guards import weakly
from tapewire.pystate.holders import MISSING, Access, Holder, Place
from tapewire.pystate.local_arrays import TraceLocalArray, local_for
from tapewire.pystate.stored import Locator, locators
from tapewire.tracer.host_arrays import type_of
from tapewire.tracer.layouts import is_contiguous
from tapewire.tracer.sources import Argument
from tapewire.tracer.tensor import Tensor
from tapewire.tracer.trace import Trace, identity
from tapewire.tracer.values import Remote

_MAX_LEARNT = 1 << 16
_MAX_DEPTH = 16
_STATE = 2  # the position of the state in the `(args, kwargs, state)` that a `Locator` searches


def _key(leaf: Any) -> Hashable | None:
    """Return the key of a leaf of state, or None if the leaf cannot be an input.

    The key is what a trace assumes of it: its type and layout, or the value of a bool or a string.
    """
    kind: Any = type(leaf)
    if kind is Tensor:
        return (leaf._type, is_contiguous(leaf)) if type(leaf._value) is Remote else None
    if kind is float or kind is int:
        return kind
    if kind is np.ndarray and leaf.dtype in NAME:
        return kind, leaf.dtype, leaf.shape, leaf.flags.c_contiguous
    return (kind, leaf) if kind is bool or kind is str else None


def _keys(leaves: Iterable[Any], start: int, seen: dict[int, int]) -> list[Hashable | None]:
    """Key the leaves from position `start` on. An array that is already in `seen` gets `Same`."""
    keys = []
    for i, leaf in enumerate(leaves, start):
        first = seen.setdefault(id(leaf), i) if type(leaf) in (Tensor, np.ndarray) else i
        keys.append(_key(leaf) if first == i else Same(first))
    return keys


def _is_plain_tree(value: Any, depth: int = 0) -> bool:
    """Whether a value can be replaced by a copy with stand-ins.

    Its containers must have no behaviour of their own, and each leaf must have a `_key`.
    """
    kind = type(value)
    if hasattr(kind, "__dataclass_fields__") or tree.is_registered(kind) or kind in tree.STAND_INS:
        return False
    if (children := tree.children(value)) is None:
        return _key(value) is not None
    return depth < _MAX_DEPTH and all(_is_plain_tree(x, depth + 1) for x in children.values())


def _arrays_in(value: Any) -> list[HostArray]:
    """The writable ndarrays that a slot holds, directly or in tuples."""
    if type(value) is np.ndarray:
        return [value] if value.flags.writeable and value.dtype in NAME else []
    is_tuple = isinstance(value, tuple) and tree.children(value) is not None
    return [x for part in value for x in _arrays_in(part)] if is_tuple else []


class Learnt:
    """The slots and the host arrays that a function's traces have found to change.

    They are known by id, and an id may be reused. At worst, that makes an input of a constant.
    """

    def __init__(self) -> None:
        self._known: Lru[Place | int, bool] = Lru(_MAX_LEARNT)

    def add_slot(self, place: Place) -> None:
        self._known.put(place, True)

    def add_array(self, array: HostArray) -> None:
        self._known.put(id(array), True)

    def changed_outside(self, place: Place, value: Any) -> None:
        """Note a slot that other code has changed between calls.

        One that holds an ndarray stays a constant, since Python may well compute with its values.
        """
        if _is_plain_tree(value) and not any(type(x) is np.ndarray for x in tree.leaves(value)):
            self.add_slot(place)

    def covers(self, holder: Holder, slot: Any, value: Any) -> bool:
        """Whether this slot, or an ndarray in it, is known to change."""
        if self._known.get((id(holder.subject), slot)):
            return True
        return any(self._known.get(id(x)) for x in _arrays_in(value))


class _Slot(NamedTuple):
    """A slot that a trace takes as an input, with the tree structure that its value must have."""

    subject: Callable[[], Any]
    access: Access
    slot: Any
    structure: tree.Structure


class StateInputs(NamedTuple):
    """The slots that one trace takes as inputs. Their leaves follow those of the arguments."""

    slots: Sequence[_Slot] = ()
    keys: Sequence[Hashable | None] = ()
    """The key that each leaf must have."""
    numbers: Sequence[int] = ()
    """The positions of the Python numbers among those leaves."""
    identities: Sequence[tuple[int, Callable[[], Any]]] = ()
    """The tensors that must stay the same objects, each with its position.

    They are those that the trace also reached in another way, or whose values Python read.
    """

    def read(self) -> tuple[list[Any], list[Any]] | None:
        """Read the slots, and return their values and leaves, or None if they no longer fit."""
        values, leaves = [], []
        for reference, access, slot, structure in self.slots:
            if (subject := reference()) is None:
                return None
            value = access.get(subject, slot)
            values.append(value)
            if structure is None:
                leaves.append(value)
                continue
            try:
                found, now = tree.flatten(value)
            except RecursionError:
                return None
            if now != structure:
                return None
            leaves += found
        if _keys(leaves, 0, {}) != self.keys:
            return None
        if any(leaves[i] is not tensor() for i, tensor in self.identities):
            return None
        return values, leaves


class Substitution:
    """A `Substitute` that makes inputs of the changing slots, as `ReachableState` finds them."""

    def __init__(self, trace: Trace, leaves: list[Any], learnt: Learnt) -> None:
        """`leaves` is the trace's own list, to which the state's leaves are appended."""
        self._trace, self._leaves, self._learnt = trace, leaves, learnt
        self._first = len(leaves)  # the position of the state's first leaf
        self._slots: list[_Slot] = []
        self._keys: list[Hashable | None] = []
        self._seen: dict[int, int] = {}
        self._stand_ins: list[Any] = []
        self._captured: list[int] = []  # the positions of tensors that already had a shadow
        self.shown: list[Any] = []
        """What the function sees in each slot."""
        self.locators: dict[int, Locator] = {}
        """By the id of each object in `shown`, how to find its counterpart in a later call."""
        self.copies: list[Holder] = []
        """The lists and dicts in `shown`, which are copies, with their first contents."""

    def __call__(self, holder: Holder, slot: Any, value: Any) -> Any:
        if holder.access is holders.SET or not self._learnt.covers(holder, slot, value):
            return MISSING
        if not _is_plain_tree(value):
            return MISSING
        leaves, structure = tree.flatten(value)
        start = len(self._keys)
        labels = tree.paths(structure, holder.label_of(slot))
        self._slots.append(_Slot(weakly(holder.subject), holder.access, slot, structure))
        self._keys += _keys(leaves, start, self._seen)
        for leaf, label in zip(leaves, labels, strict=True):
            self._leaves.append(leaf)
            self._stand_ins.append(self._stand_in(leaf, label))
        shown = tree.unflatten(structure, self._stand_ins[start:])
        self.shown.append(shown)
        self._note_copies(shown, holder.label_of(slot))
        self.locators |= locators(shown, (_STATE, len(self.shown) - 1))
        return shown

    def _stand_in(self, leaf: Any, label: str) -> Any:
        """Make an input of one leaf, and return what the function is to see in its place.

        A tensor gets a shadow and stays in its slot, so that other threads can go on using it.
        """
        trace, i = self._trace, len(self._stand_ins)
        source = Argument(self._first + i, label)
        if type(key := self._keys[i]) is Same:
            return self._stand_ins[key.position]
        if type(leaf) in (int, float):
            return trace.host.argument(leaf, label)
        if type(leaf) in (bool, str):
            return leaf
        if type(leaf) is Tensor and identity(leaf) in trace.shadows:
            self._captured.append(i)
            return leaf
        if type(leaf) is Tensor:
            tensor = trace.shadow(source, leaf._type, leaf)
        else:
            tensor = trace.shadow(source, type_of(leaf))
        if type(leaf) is np.ndarray and not leaf.ndim:
            trace.zero_dim[id(tensor)] = tensor
        tensor._dense = is_contiguous(leaf)
        trace.shared.optional.add(trace.name(tensor))
        return leaf if type(leaf) is Tensor else local_for(leaf, trace, tensor)

    def _note_copies(self, value: Any, label: str) -> None:
        children = tree.children(value) or {}
        if access := holders.container_access(value):
            self.copies.append(Holder(access, value, label, children, is_whole=True))
        for key, child in children.items():
            self._note_copies(child, f"{label}[{key!r}]")

    def finish(self, reached: dict[int, Any]) -> StateInputs:
        """Return the trace's `StateInputs`. `reached` has the objects that it found otherwise."""
        leaves = self._leaves[self._first :]
        fixed = {id(x) for x, _ in self._trace.shared.pins}
        return StateInputs(
            self._slots,
            self._keys,
            [i for i, x in enumerate(leaves) if type(x) in (int, float)],
            [
                (i, weakly(x))
                for i, x in enumerate(leaves)
                if type(x) is Tensor and (i in self._captured or id(x) in fixed or id(x) in reached)
            ],
        )


class Proxies:
    """A `Substitute` that wraps ndarrays in `TraceLocalArray`, to see which get traced values."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self.by_array: dict[int, tuple[HostArray, TraceLocalArray, HostArray]] = {}
        """By an array's id: the array, its proxy, and a copy of what it held."""

    def __call__(self, holder: Holder, slot: Any, value: Any) -> Any:
        if holder.access is holders.SET or not _arrays_in(value):
            return MISSING
        return self._shown(value)

    def _shown(self, value: Any) -> Any:
        if not _arrays_in(value):
            return value
        if isinstance(value, tuple):
            return tuple.__new__(type(value), map(self._shown, value))
        if id(value) not in self.by_array:
            self.by_array[id(value)] = value, local_for(value, self._trace), value.copy("K")
        return self.by_array[id(value)][1]

    def written(self) -> list[tuple[HostArray, Tensor]]:
        """Return each array whose proxy now holds a traced value, with that value."""
        pairs = [(array, local._resolve()) for array, local, _ in self.by_array.values()]
        return [(array, now) for array, now in pairs if isinstance(now, Tensor)]

    def changed_on_host(self) -> list[HostArray]:
        """Return the arrays whose real contents have changed during the trace."""
        pairs = [(array, copy) for array, _, copy in self.by_array.values()]
        return [array for array, copy in pairs if array.tobytes() != copy.tobytes()]

    def rewind(self) -> None:
        """Restore the contents that each array had before the trace."""
        for array, _, copy in self.by_array.values():
            array[...] = copy
