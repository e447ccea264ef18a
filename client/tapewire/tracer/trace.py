"""A trace: the graph that is being recorded, and where each of its inputs will come from.

A trace's nodes use only that trace's own names. A tensor from outside it gets a *shadow* on first
use: a traced tensor that starts as an input, and takes any in-place writes. For example:

    def f(x):
        total[...] += x  # `total` is a tensor from outside

The shadow of `total` ends with another name than its input's, which is how `staging` finds that
each call must write a result back to `total`.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from tapewire.errors import NeedsValue
from tapewire.ir.builder import Builder
from tapewire.ir.dims import Dim
from tapewire.ir.dtypes import DType, HostArray
from tapewire.ir.literal import Constant
from tapewire.ir.types import TensorType
from tapewire.remote import sites
from tapewire.remote.session import Session
from tapewire.remote.sites import Site
from tapewire.tracer import placement
from tapewire.tracer.context import Context
from tapewire.tracer.context import context as _context
from tapewire.tracer.host_arrays import host_array, type_of
from tapewire.tracer.layouts import is_contiguous
from tapewire.tracer.numbers import HostProgram
from tapewire.tracer.rolling import FlowState, Rolling
from tapewire.tracer.sources import (
    Argument,
    Capture,
    Given,
    HostNumber,
    LargeConstant,
    Source,
)
from tapewire.tracer.taint import tainted
from tapewire.tracer.tensor import Tensor
from tapewire.tracer.values import Remote, Traced
from tapewire.tracer.varying import Constants

context = cast("Context[Trace]", _context)
"""The thread's context, for the layers that know what a `Trace` is."""
_MAX_LITERAL = 1024  # bytes; a larger constant is an input


class TracedInput(NamedTuple):
    """An argument, a capture or a variable, together with its shadow in the trace.

    `tensor` is the shadow, and `input` is the name that it started with. The function has changed
    it in place if the shadow's name is now another.
    """

    tensor: Tensor
    input: str
    source: Given
    is_variable: bool


class FeedUse(NamedTuple):
    """One take from a feed or put to a feed. `names` are the values of the item's tensors."""

    session: Session
    feed: str
    timeout_ms: float | None
    names: Sequence[str]


class Shared:
    """The state that a trace shares with the traces of its branches and loop bodies."""

    def __init__(self, records_lines: bool, leaves: Sequence[Any]) -> None:
        self.records_lines = records_lines
        self.leaves = leaves
        """The flat arguments of the call that is being traced, then any inputs from its state."""
        self.captured: list[Tensor] = []
        """The tensors that any of the traces has captured from outside itself."""
        self.counts: set[int] = set()
        """Each result that `Trace.component_count` has given. They must all be equal."""
        self.host = HostProgram()
        self.sites: list[Site | None] = []
        """The user's line for each node, indexed by the node's origin."""
        self.pins: list[tuple[Tensor, Remote]] = []
        """The outside tensors that Python has read, each with the value that it had."""
        self.writes = False
        """Whether anything has been written in place."""
        self.regroups = False
        """Whether a step, such as a reshape, is a view of some memory layouts only.

        If `writes` is also set, the trace depends on which arguments are contiguous.
        """
        self.copies: dict[int, Tensor] = {}
        """By id, the results of reshapes that copied, but might be views in another layout."""
        self.home = ""
        """The traced function's package, whose code counts as the user's."""
        self.locals: list[Any] = []
        """The `_Memory` of each `TraceLocalArray` that has become a tensor."""
        self.checked: set[int] = set()
        """The origins of the nodes to check for NaN."""
        self.token: Tensor | None = None
        """The effect token, once `Trace.token` has made it."""
        self.scalars_matter = False
        """Whether `+=` has met a 0-d tensor, for which a scalar and a 0-d ndarray differ."""
        self.optional: set[str] = set()
        """The inputs that the def drops if it does not use them."""
        self.unread: dict[str, tuple[str, str]] = {}
        """The logs and counters that a branch or a body has changed, which nothing may read.

        Each name maps to the body's role and the change's label, for the error message.
        """
        self.constants: Constants | None = None
        """What tells which constants differ from those of the function's earlier traces."""
        self.flow = FlowState()
        self.generators: dict[int, Callable[[Dim], Tensor]] = {}
        """By the `identity` of its state, each random generator that has drawn in these traces.

        The function draws a new state for each of a number of rows, which `tw.vmap` needs.
        """


class Trace:
    """The graph that is being recorded for one function, branch or loop body."""

    def __init__(
        self, parent: Trace | None = None, records_lines: bool = True, leaves: Sequence[Any] = ()
    ) -> None:
        """Start an empty trace.

        A branch or a loop's body has a `parent`, whose values it may capture. Without
        `records_lines`, nodes get no source lines, and errors name the line of each call instead.
        `leaves` are the arguments of the call that is being traced.
        """
        self.parent = parent
        self.shared: Shared = Shared(records_lines, leaves) if parent is None else parent.shared
        self.host, self.sites = self.shared.host, self.shared.sites
        self.builder = Builder()
        self.made_at: dict[str, int] = {}
        """By a value's name, the index of the node that made it. Inputs are absent."""
        self.sources: dict[str, Source] = {}
        """By an input's name, where each call gets it from."""
        self.shadows: dict[int, TracedInput] = {}
        """The inputs that the function may change in place, by `identity`."""
        self.trainable: set[str] = set()
        """The names of the values that trainable variables have had."""
        self.zero_dim: dict[int, Tensor] = {}
        """By id, the tensors that stand for 0-d ndarrays and not for NumPy scalars."""
        self.replicated: set[str] = set()
        """The names of values that outside a trace would be ordinary tensors, not parallel ones."""
        self.takes: list[FeedUse] = []
        self.puts: list[FeedUse] = []
        self.rolling: Rolling = (
            Rolling.MAY_RUN if parent and parent.rolling is not Rolling.NO else Rolling.NO
        )
        self.views: dict[int, tuple[Tensor, Tensor]] | None = None
        """By id, each outer view that it uses, with its own view of the base's shadow.

        Only the trace of a Python `if` or loop has these. Any other shadows a view by itself.
        """
        self.retakes_views = False
        """Whether those views ignore their outer values, as earlier trips may change the bases."""
        self.merged: set[str] = set()
        """The names of the results of Python's `if` and loops."""
        self.floats: dict[str, Site | None] = {}
        """The names of the results of `float(t)`, with their lines."""
        self._numbers: dict[tuple[int, DType], str] = {}
        self._constants: dict[int, tuple[str, HostArray]] = {}

    def sees(self, other: Trace) -> bool:
        """Whether this trace may use the values of `other`: it is `other`, or is nested in it."""
        return other is self or (self.parent is not None and self.parent.sees(other))

    def tensor(self, name: str, site: Site | None = None) -> Tensor:
        """Return a new tensor for the value of this name."""
        return Tensor._of(Traced(self, name, self.builder.types[name], site))

    def input(self, source: Source, type_: TensorType) -> Tensor:
        """Add an input to the graph, which each call fills from `source`."""
        name = self.builder.input(self.builder.fresh(), type_)
        self.sources[name] = source
        return self.tensor(name, sites.here() if self.shared.records_lines else None)

    def shadow(self, source: Given, type_: TensorType, outer: Tensor | None = None) -> Tensor:
        """Add an input that the function may change in place, and return its shadow.

        `outer` is the captured tensor or the variable that it stands for, if there is one.
        """
        tensor = self.input(source, type_)
        name = self.name(tensor)
        is_variable = outer is not None and outer._is_variable
        self.shadows[identity(tensor if outer is None else outer)] = TracedInput(
            tensor, name, source, is_variable
        )
        if outer is not None and is_variable and outer._handle().trainable:
            self.trainable.add(name)
        return tensor

    def local(self, tensor: Tensor) -> Tensor:
        """Return the tensor itself if it is this trace's, else its shadow, capturing it if new."""
        value = tensor._value
        if type(value) is Traced and value.trace is self:
            return tensor
        if (known := self.shadows.get(identity(tensor))) is not None:
            return known.tensor
        if isinstance(value := tensor._current_value(), Traced) and not self.sees(value.trace):
            raise value.leak_error()
        if type(value) is Traced and value.trace is self:  # a row, which has only now been taken
            return tensor
        view = tensor._view
        if self.views is not None and type(value) is Traced and view and view.can_be_retaken:
            if id(tensor) not in self.views:
                self.views[id(tensor)] = tensor, view.taken_in(self, tensor)
            return self.views[id(tensor)][1]
        self.shared.captured.append(tensor)
        label = (tensor.name or "variable") if tensor._is_variable else "capture"
        shadow = self.shadow(Capture(tensor, label), tensor._type, tensor)
        shadow._dense = is_contiguous(tensor)
        return shadow

    def has_changed(self, tensor: Tensor) -> bool:
        """Whether this trace has written to an outer tensor, or has made it stale."""
        shadow = self.shadows.get(identity(tensor))
        if shadow is None:
            return False
        value = shadow.tensor._value
        return type(value) is not Traced or value.name != shadow.input

    def note_inspection(self, tensor: Tensor) -> None:
        """Raise if Python asks for the text or the type of what only rolling has made a tensor."""
        is_rolled = self.rolling is not Rolling.NO
        if not is_rolled and self.shared.flow.rolled_trips and type(tensor._value) is not Remote:
            value = tensor._current_value()
            assert type(value) is Traced
            sources = value.trace.sources.items()
            inputs = [x for x, y in sources if type(y) not in (LargeConstant, HostNumber)]
            is_rolled = value.name not in tainted(value.trace.builder.nodes, inputs)
        if is_rolled:
            raise NeedsValue("Python asks for the text or the type of an array from a loop")

    def is_scalar(self, tensor: Tensor) -> bool:
        """Whether a 0-d tensor stands for a NumPy scalar, and not for a 0-d ndarray."""
        self.shared.scalars_matter = True
        if id(tensor) in self.zero_dim:
            return False
        return self.views is None or self.parent is None or self.parent.is_scalar(tensor)

    def component_count(self) -> int:
        """Return the number of components of the device that the call will run on.

        The trace then depends on that number, so a call with another gets another trace.
        """
        count = placement.component_count([*self.shared.leaves, *self.shared.captured])
        self.shared.counts.add(count)
        return count

    def is_broadcast(self, tensor: Tensor) -> bool:
        """Whether the call is parallel and `tensor` is an ordinary one that each component gets."""
        if placement.is_parallel(tensor):  # it is about to be captured, and decides the device
            self.shared.captured.append(tensor)
        if self.component_count() == 1:
            return False
        if isinstance(value := tensor._current_value(), Remote):
            return not placement.is_parallel(tensor)
        if value.name in value.trace.replicated:
            return True
        source = value.trace.sources.get(value.name)
        outer = source.given(self.shared.leaves) if isinstance(source, Argument | Capture) else None
        return isinstance(outer, Tensor) and self.is_broadcast(outer)

    def name(self, tensor: Tensor) -> str:
        """Return the name of the tensor's current value in this trace, capturing it if need be."""
        return self.local(tensor)._current_value().name

    def add(self, op: str, inputs: Sequence[Tensor], attrs: Mapping[str, Any]) -> list[Tensor]:
        """Add a node whose inputs are these tensors, and return its outputs."""
        return self.add_named(op, [self.name(x) for x in inputs], attrs)

    def add_named(self, op: str, inputs: Sequence[str], attrs: Mapping[str, Any]) -> list[Tensor]:
        """Add a node whose inputs are given by name, and note the user's line for it."""
        self.builder.origin = len(self.sites)
        outputs = self.builder.add(op, inputs, attrs)
        site = sites.here() if self.shared.records_lines else None
        for name in outputs:
            self.made_at[name] = len(self.builder.nodes) - 1
        if context.checks_numerics:
            self.shared.checked.add(len(self.sites))
        self.sites.append(site)
        return [self.tensor(name, site) for name in outputs]

    def token(self) -> Tensor:
        """Return the effect token, a tensor that each print reads and overwrites.

        That dependency keeps prints in order, inside their loops, and safe from dead-code
        elimination.
        """
        if self.parent is not None:
            return self.parent.token()
        if self.shared.token is None:
            self.shared.token = self.constant(False)
        return self.shared.token

    def assign(self, variable: Tensor, new: Tensor) -> None:
        """Record that a variable takes a new value."""
        shadow = self.local(variable)
        trainable = self.name(shadow) in self.trainable
        shadow._value = self.add("reassign", [shadow, new], {})[0]._value
        if trainable:
            self.trainable.add(self.name(shadow))

    def constant(self, data: Any, dtype: DType | None = None) -> Tensor:
        """Return host data as a traced tensor.

        A uniform array becomes a broadcast scalar, and a small one a literal in the def. One that
        is large, or that varies from trace to trace, becomes an input.
        """
        array = host_array(data, dtype)
        constants = self.shared.constants
        if constants is not None and constants.varies(array):
            tensor = self._uploaded(array, id(data))
        elif array.size > 1 and _is_uniform(array):
            scalar = self._literal(np.asarray(array[(0,) * array.ndim]))
            tensor = self.add("broadcast", [scalar], {"shape": array.shape})[0]
        elif array.nbytes <= _MAX_LITERAL:
            tensor = self._literal(array)
        else:
            tensor = self._uploaded(array, id(data))
        tensor._dense = array.ndim < 2 or array.flags.c_contiguous
        return tensor

    def _literal(self, array: HostArray) -> Tensor:
        return self.add("constant", (), {"value": Constant.of(array)})[0]

    def _uploaded(self, array: HostArray, key: int) -> Tensor:
        """Make a constant an input of the outermost trace.

        `key` is the id of the user's object. A large one that is used again unchanged shares one
        input.
        """
        if self.parent is not None:
            return Tensor._of(self.local(self.parent._uploaded(array, key))._current_value())
        if array.nbytes > _MAX_LITERAL and key in self._constants:
            name, earlier = self._constants[key]
            if same_bits(earlier, array):
                return self.tensor(name)
        source = LargeConstant(array.copy())
        tensor = self.input(source, type_of(array))
        self._constants[key] = self.name(tensor), source.array
        return tensor

    def number(self, slot: int, dtype: DType) -> Tensor:
        """Return the Python number in a slot of the `HostProgram` as a 0-d input of this dtype."""
        if self.parent is not None:
            return Tensor._of(self.local(self.parent.number(slot, dtype))._current_value())
        if (slot, dtype) not in self._numbers:
            # If the number does not fit the dtype, raise now, at the user's line.
            host_array(self.host.values[slot], dtype)
            source = HostNumber(slot, dtype, self.host.labels[slot])
            self._numbers[slot, dtype] = self.name(self.input(source, TensorType(dtype, ())))
        return self.tensor(self._numbers[slot, dtype])

    def pin(self, tensor: Tensor) -> Remote:
        """Return the handle of an outside tensor that Python is about to read.

        The trace then holds only for as long as the tensor has this value.
        """
        shadow = self.shadows.get(identity(tensor))
        if tensor._is_variable or (shadow and self.name(shadow.tensor) != shadow.input):
            raise NeedsValue(
                "Python cannot read a variable, or a tensor that has been changed, inside a traced "
                "function; compute with it, or return it and read it outside"
            )
        if self.parent is not None:
            return self.parent.pin(tensor)
        value = tensor._handle()
        self.shared.pins.append((tensor, value))
        return value


def identity(tensor: Tensor) -> int:
    """Return the key of a tensor in `Trace.shadows`.

    A variable is keyed by its handle, since two objects may stand for one named variable.
    """
    return id(tensor._value if tensor._is_variable else tensor)


def _bits(array: HostArray) -> HostArray:
    return array.view("V16" if array.itemsize == 16 else f"u{array.itemsize}")


def _is_uniform(array: HostArray) -> bool:
    bits = _bits(array)
    first = bits[(0,) * array.ndim]
    return bool(bits[(-1,) * array.ndim] == first and (bits == first).all())


def same_bits(a: HostArray, b: HostArray) -> bool:
    """Whether two arrays are equal bit for bit, so that NaN matches NaN and 0.0 is not -0.0."""
    return a.dtype == b.dtype and np.array_equal(_bits(a), _bits(b))
