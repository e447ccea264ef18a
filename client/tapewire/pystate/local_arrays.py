"""The stand-in for an ndarray that traced code has made, and calling NumPy on such stand-ins.

A `TraceLocalArray` is an ordinary ndarray inside until a traced value is written to it:

    out = np.zeros(3)  # Python can still read its values
    out[0] = x.sum()   # from here on, it stands for a traced tensor
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from tapewire import tree
from tapewire.errors import TraceError
from tapewire.ir import dtypes
from tapewire.numpy_api.conversion import asarray
from tapewire.numpy_api.ragged import Ragged
from tapewire.tracer.numbers import Number
from tapewire.tracer.numpy_registry import TABLE, array_function, name_out
from tapewire.tracer.scalars import Scalar
from tapewire.tracer.tensor import Tensor
from tapewire.tracer.trace import Trace, context, identity

_WRITING_FUNCTIONS = {np.copyto, np.put, np.putmask, np.place, np.fill_diagonal, np.put_along_axis}
_AS_ARRAY, _UNINITIALIZED = (np.asarray, np.asanyarray), (np.empty, np.empty_like)
_WRITING_METHODS = {"__setitem__", "fill", "sort", "partition", "put"}


class _Memory:
    """The storage that a `TraceLocalArray` shares with its views: an ndarray, and later a tensor.

    Without a `trace`, the ndarray is from outside the function, and cannot take traced values.
    """

    def __init__(self, array: np.ndarray[Any, Any], trace: Trace | None) -> None:
        self.array, self.trace = array, trace
        self.tensor: Tensor | None = None
        self._first: object = None
        """The tensor's value while it still equals the ndarray."""

    def is_known(self) -> bool:
        """Whether the ndarray is still up to date: no trace has written to the tensor."""
        if self.tensor is None:
            return True
        trace = context.trace
        while trace is not None and self._first is not None:
            shadow = trace.shadows.get(identity(self.tensor))
            if shadow is not None and trace.name(shadow.tensor) != shadow.input:
                self._first = None
            trace = trace.parent
        return self.tensor._value is self._first

    def is_ours(self) -> bool:
        """Whether it belongs to the current trace, or to one around that."""
        return (
            self.trace is not None and context.trace is not None and context.trace.sees(self.trace)
        )

    def as_tensor(self) -> Tensor:
        """Return the memory's tensor, which starts as a constant of the ndarray's contents."""
        if self.trace is None or not self.is_ours():
            raise TraceError(
                "a traced value cannot be stored in an ndarray from outside the function; "
                "pass that as an argument, or start from np.array(a), which copies it"
            )
        if self.tensor is None:
            self.tensor = self.trace.constant(self.array)
            self.trace.zero_dim[id(self.tensor)] = self.tensor
            self._first = self.tensor._value
            self.trace.shared.locals.append(self)
        return self.tensor


def _forwarding(name: str) -> Callable[..., Any]:
    """Make a method of `TraceLocalArray` that calls the same one of its ndarray or tensor."""

    def method(array: Any, *args: Any, **kwargs: Any) -> Any:
        is_mixed = isinstance(array, np.ndarray) and holds_traced((args, kwargs))
        return getattr(asarray(array) if is_mixed else array, name)(*args, **kwargs)

    def forward(self: TraceLocalArray, *args: Any, **kwargs: Any) -> Any:
        # What a traced index selects may be a view that is written to later, so the array must
        # become a tensor now.
        is_open = name == "__getitem__" and self._memory.is_ours() and holds_traced(resolved(args))
        args, kwargs = name_out(getattr(np, name, None), (self, *args), kwargs)
        written = self if is_open or name in _WRITING_METHODS else kwargs.get("out")
        return apply_resolved(method, args, kwargs, written)

    return forward


def _converting(function: Callable[..., Any]) -> Callable[..., Any]:
    """Make a method that applies a conversion, such as `float`, to the ndarray or tensor."""
    return lambda self, *args: function(self._resolve(), *args)


class TraceLocalArray(NDArrayOperatorsMixin):
    """A stand-in for an ndarray in a trace, into which traced values can be written.

    It passes `isinstance(x, np.ndarray)`, and NumPy computes with it on the host while it can.
    """

    __slots__ = ("__weakref__", "_array", "_memory", "_view")
    _array: np.ndarray[Any, Any]
    _memory: _Memory
    _view: Callable[[], Tensor]
    """A function that takes this same view of the memory's tensor."""

    def __init__(
        self, array: Any, memory: _Memory, view: Callable[[], Tensor] | None = None
    ) -> None:
        # Its own `__setattr__` forwards to the array.
        object.__setattr__(self, "_array", array)
        object.__setattr__(self, "_memory", memory)
        object.__setattr__(self, "_view", view or memory.as_tensor)

    def _resolve(self) -> Any:
        """Return what it stands for now: its ndarray if that is up to date, and else a tensor."""
        return self._array if self._memory.is_known() else self._view()

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return np.ndarray  # for isinstance

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        array = np.asarray(self._resolve())
        if self._memory.tensor is not None:  # make it read-only, as a write would miss the tensor
            array = np.broadcast_to(array, array.shape)
        return np.array(array, dtype, copy=copy)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        written = args[0] if method == "at" else kwargs.get("out", (None,))[0]
        return apply_resolved(getattr(ufunc, method), args, kwargs, written)

    def __array_function__(self, function: Any, types: object, args: Any, kwargs: Any) -> Any:
        return call_numpy(function, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if callable(getattr(np.ndarray, name, None)):
            return functools.partial(_forwarding(name), self)
        if name == "flat":  # which may be written to later
            return apply_resolved(operator.attrgetter(name), (self,), {}, self, always=True)
        return apply_resolved(operator.attrgetter(name), (self,), {}, None)

    def __setattr__(self, name: str, value: Any) -> None:
        apply_resolved(setattr, (self, name, value), {}, self)

    def __iter__(self) -> Iterator[Any]:
        return (self[i] for i in range(len(self)))

    def __len__(self) -> int:
        return len(self._array)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._resolve().__reduce_ex__(protocol)

    __getitem__, __setitem__ = _forwarding("__getitem__"), _forwarding("__setitem__")
    __contains__, __copy__, __deepcopy__ = map(
        _forwarding, ("__contains__", "__copy__", "__deepcopy__")
    )
    __bool__, __int__, __float__ = _converting(bool), _converting(int), _converting(float)
    __complex__, __index__ = _converting(complex), _converting(operator.index)
    __str__, __repr__, __format__ = _converting(str), _converting(repr), _converting(format)


tree.STAND_INS.add(TraceLocalArray)


def _mapped(function: Callable[[Any], Any], value: Any) -> Any:
    """Apply `function` to each leaf of nested plain tuples, lists and dicts."""
    if type(value) in (tuple, list):
        return type(value)([_mapped(function, x) for x in value])
    if type(value) is dict:
        return {key: _mapped(function, x) for key, x in value.items()}
    return function(value)


def resolved(value: Any, opened: TraceLocalArray | None = None) -> Any:
    """Resolve each `TraceLocalArray` in `value`. The one that is `opened` becomes a tensor."""

    def resolve(x: Any) -> Any:
        if type(x) is not TraceLocalArray:
            return x
        return x._view() if x is opened else x._resolve()

    return _mapped(resolve, value)


def holds_traced(value: Any, counts_arguments: bool = True) -> bool:
    """Whether there is a tensor or a stand-in in nested tuples, lists, dicts and slices.

    The stand-in for a changing argument counts only with `counts_arguments`, and never in a slice.
    """
    if type(value) in (tuple, list, dict):
        parts = value.values() if type(value) is dict else value
        return any(holds_traced(x, counts_arguments) for x in parts)
    if type(value) is slice:
        return holds_traced((value.start, value.stop), counts_arguments=False)
    return isinstance(value, Tensor | Scalar | Ragged) and (
        counts_arguments or type(value) is not Number
    )


def apply_resolved(
    function: Callable[..., Any], args: Any, kwargs: Any, written: Any, always: bool = False
) -> Any:
    """Call `function` with each `TraceLocalArray` resolved, and wrap the ndarrays that it returns.

    `written` is the argument that it may write to. That becomes a tensor if the write cannot be
    done on the host, or with `always`, whenever it belongs to the trace.
    """
    given = resolved((args, kwargs))
    if type(written) is TraceLocalArray:
        memory = written._memory
        # A branch or a body runs any number of times, so the host cannot write for it.
        is_elsewhere = memory.is_ours() and (
            always or memory.tensor is not None or memory.trace is not context.trace
        )
        if is_elsewhere or holds_traced(given):
            given = resolved((args, kwargs), written)
    result = function(*given[0], **given[1])
    if type(written) is TraceLocalArray and "out" in kwargs and type(result) is not tuple:
        return written
    if context.trace is None:
        return result
    operands: list[Any] = []
    _mapped(operands.append, (args, kwargs))
    operands = [x for x in operands if isinstance(x, np.ndarray)]

    def again(parent: TraceLocalArray, index: int | None) -> Tensor:
        """Repeat the call on the parent's tensor, to take the same view of that."""
        redone = _mapped(lambda x: parent._view() if x is parent._array else x, given)
        found = function(*redone[0], **redone[1])
        return found if index is None else found[index]  # type: ignore[no-any-return]

    def wrap(array: Any, index: int | None = None) -> Any:
        if type(array) is not np.ndarray or array.dtype not in dtypes.NAME:
            return array
        for x in operands:
            own = x._array if type(x) is TraceLocalArray else x
            if array is own or (array.base is not None and np.may_share_memory(array, own)):
                if type(x) is not TraceLocalArray:
                    return TraceLocalArray(array, _Memory(array, None))
                if array is own:
                    return x
                return TraceLocalArray(array, x._memory, functools.partial(again, x, index))
        return TraceLocalArray(array, _Memory(array, context.trace))

    if not isinstance(result, list | tuple):
        return wrap(result)
    wrapped = [*map(wrap, result, range(len(result)))]
    return wrapped if isinstance(result, list) else tuple.__new__(type(result), wrapped)


def call_numpy(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a NumPy function for the user's code, through its lowering if an argument is traced."""

    def dispatch(*args: Any, **kwargs: Any) -> Any:
        if Ragged in map(type, args):
            return (
                args[0]
                if function in _AS_ARRAY and len(args) + len(kwargs) == 1
                else function(*args, **kwargs)
            )
        if holds_traced((args, kwargs)) and function in TABLE:
            return array_function(None, function, (), args, kwargs)
        made = function(*args, **kwargs)
        if function in _UNINITIALIZED and type(made) is np.ndarray and made.dtype in dtypes.NAME:
            made[...] = 0  # so that a def is the same in every process, and need not hold the data
        return made

    args, kwargs = name_out(function, args, kwargs)
    written = args[0] if args and function in _WRITING_FUNCTIONS else kwargs.get("out")
    return apply_resolved(dispatch, args, kwargs, written)


def local_for(
    array: np.ndarray[Any, Any], trace: Trace, values: Tensor | None = None
) -> TraceLocalArray:
    """Make a stand-in for an ndarray from outside. The caller must store what is written to it.

    With `values`, it holds that traced value from the start.
    """
    memory = _Memory(array, trace)
    memory.tensor = values
    return TraceLocalArray(array, memory)


def remember_locals(trace: Trace) -> Callable[[], None]:
    """Return a function that undoes what nested traces do to the host arrays of this one."""
    memories = trace.shared.locals
    states = [(x, x._first) for x in memories]

    def restore() -> None:
        for memory in memories[len(states) :]:
            memory.tensor = memory._first = None
        del memories[len(states) :]
        for memory, first in states:
            memory._first = first

    return restore
