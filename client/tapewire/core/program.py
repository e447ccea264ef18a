"""A finished trace: a def, and how to call it with a function's arguments."""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np

from tapewire import tree
from tapewire.core import views
from tapewire.core.checking import with_checks
from tapewire.core.context import context
from tapewire.core.naming import numbered
from tapewire.core.numbers import HostProgram
from tapewire.core.tensor import Tensor
from tapewire.core.trace import Source
from tapewire.core.values import Remote, host_array, type_of
from tapewire.errors import Error, InvalidValue, TraceError, quote
from tapewire.ir import dims, types
from tapewire.ir.connectivity import dependencies
from tapewire.ir.definition import Definition
from tapewire.ir.dtypes import HostArray
from tapewire.ir.specialize import specialize
from tapewire.ir.types import TensorType
from tapewire.lru import Lru
from tapewire.remote import session as sessions
from tapewire.remote import sites, transfers
from tapewire.remote.session import Session
from tapewire.remote.sites import Site
from tapewire.wire import commands as c


class Result(NamedTuple):
    """A leaf of the function's result."""

    kind: Literal["output", "number", "fixed"]
    what: Any  # an output's position; a host slot; the leaf itself
    dense: bool = True
    base: Source | None = None  # what it is a view of
    steps: tuple[views.Step, ...] | None = None


def choose_session(values: Sequence[object], given: Sequence[Session] = ()) -> Session:
    found = None
    for x in (*values, *given):
        session = x.session if type(x) is Remote else x if type(x) is Session else found
        if found is not None and session is not found:
            for channel in (x._channel for x in (found, session) if x and x._channel.lost):
                raise channel.loss()
            raise InvalidValue("these tensors belong to different sessions; move one with .numpy()")
        found = session
    return found or sessions.default()


def choose_device(values: Sequence[object], session: Session) -> str:
    """The one in force, else the first tensor's, else the server's first."""
    if (name := context.device) is None:
        for x in values:
            if type(x) is Remote:
                return x.device
    return session._device(name)


@dataclass(eq=False)
class Program:
    definition: Definition
    sources: Sequence[Source]
    sites: Sequence[Site | None]
    structure: tree.Structure
    results: Sequence[Result]
    writes: Sequence[tuple[Source, int]]  # outputs that replace the contents of an argument
    kept: int  # the outputs after these only go to feeds
    takes: tuple[c.Take, ...]
    puts: tuple[c.Put, ...]
    sessions: Sequence[Session]  # of those feeds
    host: HostProgram
    pins: Sequence[tuple[Tensor, Remote]]
    layout_matters: bool
    _uploads: weakref.WeakKeyDictionary[Session, dict[tuple[int, str], Remote]] = field(
        default_factory=weakref.WeakKeyDictionary
    )
    _bound: Lru[tuple[tuple[str, int], ...], tuple[TensorType, ...]] = field(
        default_factory=lambda: Lru(256)
    )

    @cached_property
    def _dependencies(self) -> tuple[int, ...]:
        return dependencies(self.definition._graph)[: self.kept]

    @cached_property
    def _constants(self) -> list[int]:
        return [i for i, source in enumerate(self.sources) if source.kind == "constant"]

    @cached_property
    def _views(self) -> list[tuple[int, Source, tuple[views.Step, ...] | None]]:
        return [(i, x.base, x.steps) for i, x in enumerate(self.results) if x.base is not None]

    @cached_property
    def _names(self) -> set[str]:
        graph = self.definition._graph
        return dims.names(dim for type_ in graph.types_of(graph.inputs) for dim in type_.shape)

    @cached_property
    def _output_types(self) -> tuple[TensorType, ...]:
        return self.definition._graph.types_of(self.definition._graph.outputs[: self.kept])

    @cached_property
    def _checked(self) -> tuple[Definition, list[Site | None]]:
        """The def and its lines, for a call under `check_numerics`."""
        definition, lines = self.definition, list[Site | None]()
        graph = numbered(with_checks(definition._graph, range(len(self.sites))), self.sites, lines)
        return Definition(definition._name, graph, definition._updates), lines

    def admits(self, numbers: Sequence[Any]) -> list[Any] | None:
        """The host slots for a call with these changing numbers, if the trace holds for it."""
        if self.pins and any(tensor._own() is not value for tensor, value in self.pins):
            return None
        return self.host.replay(numbers)

    def run(self, leaves: Sequence[Any], slots: Sequence[Any], device: str | None = None) -> Any:
        """Send the call and return its result. Arrays among `leaves` come from `host_array`."""
        values: list[Any] = []
        dense = True
        for kind, what, _ in self.sources:
            if kind == "argument" or kind == "capture":
                x = leaves[what] if kind == "argument" else what
                is_tensor = isinstance(x, Tensor)
                dense = dense and (x._dense if is_tensor else x.ndim < 2 or x.flags.c_contiguous)
                values.append(x._remote() if is_tensor else x)
            else:
                values.append(host_array(slots[what[0]], what[1]) if kind == "number" else what)
        sizes = self._bind(values) if self._names else {}
        outputs = self._send(values, sizes, device)

        for source, j in self.writes:
            _write_back(_object(source, leaves), outputs[j])
        found = []
        for kind_, what, is_dense, _, _ in self.results:
            if kind_ == "output":
                x = outputs[what]
                found.append(Tensor._of(x, (dense and is_dense) or len(x.type.shape) < 2))
            else:
                found.append(slots[what] if kind_ == "number" else what)
        for i, base, steps in self._views:
            parent = found[base.what] if base.kind == "result" else _object(base, leaves)
            if isinstance(parent, Tensor):
                known = steps is not None and len(sizes) == len(self._names)
                bound = tuple(x.bound(sizes, outputs) for x in steps or ()) if known else None
                views.attach(found[i], parent, bound)
        return found[0] if self.structure is None else tree.unflatten(self.structure, found)

    def _bind(self, values: Sequence[Any]) -> dict[str, int]:
        graph = self.definition._graph
        return types.bind(
            (
                f"the argument {quote(name)}",
                graph.types[name],
                x.type if type(x) is Remote else type_of(x),
            )
            for name, x in zip(graph.inputs, values, strict=True)
            if x is not None
        )

    def _types(self, sizes: Mapping[str, int]) -> tuple[TensorType, ...] | None:
        """The outputs' types, or None if they depend on an item that is still in its feed."""
        if len(sizes) < len(self._names):
            needed = dims.names(dim for type_ in self._output_types for dim in type_.shape)
            return (
                tuple(x.bound(sizes) for x in self._output_types)
                if needed <= sizes.keys()
                else None
            )

        def check() -> tuple[TensorType, ...]:
            try:
                graph = specialize(self.definition._graph, sizes)
            except Error as error:
                where = ", ".join(f"{name} = {size}" for name, size in sizes.items())
                message = sites.located(
                    f"{error} (with {where})", sites.here(), self.sites, error._node
                )
                error.args, error._located = (message,), True
                raise
            return graph.types_of(graph.outputs[: self.kept])

        return self._bound.fetch(tuple(sizes.items()), check)

    def _send(
        self, values: list[Any], sizes: Mapping[str, int], device: str | None
    ) -> list[Remote]:
        known = self._types(sizes) if self._names else self._output_types
        session = choose_session(values, self.sessions)
        device = choose_device(values, session) if device is None else session._device(device)
        definition, lines = (
            self._checked if context.checks_numerics else (self.definition, self.sites)
        )
        channel, function = session._channel, session._register(definition)
        for i in self._constants:
            values[i] = self._uploaded(i, session, device)
        outputs, tapes = [], []
        names: list[str | None] = [None] * len(definition._graph.outputs)
        for j, type_ in enumerate(known or self._output_types):
            outputs.append(output := Remote(session, type_, device))
            names[j] = output.name
        for tape in context.tapes:
            if name := tape.record(values, outputs, self._dependencies):
                tapes.append(name)
        if tapes and context.checks_numerics:  # a lone op has no line of its own
            channel.lines.put(definition.id, [x or sites.here() for x in lines])
        elif tapes:
            channel.lines.put(definition.id, lines)
        inputs, _held = transfers.operands(channel, values, device)
        call = c.Call(
            function.name, inputs, names, device, tuple(tapes), self.takes, self.puts, known is None
        )
        if known is not None:
            channel.send(call, None, lines)
        else:
            for output, shape in zip(outputs, channel.ask(call, lines), strict=False):
                output.type = TensorType(output.type.dtype, tuple(shape))
        return outputs

    def _uploaded(self, i: int, session: Session, device: str) -> Remote:
        uploads = self._uploads.setdefault(session, {})
        if (i, device) not in uploads:
            uploads[i, device] = upload(self.sources[i].what, session, device)
        return uploads[i, device]


def upload(array: HostArray, session: Session, device: str) -> Remote:
    value = Remote(session, type_of(array), device)
    transfers.upload(value, array, device)
    return value


def _object(source: Source, leaves: Sequence[Any]) -> Any:
    return leaves[source.what] if source.kind == "argument" else source.what


def _write_back(target: Tensor | HostArray, value: Remote) -> None:
    if isinstance(target, Tensor):
        views.write(target, Tensor._of(value))
    else:
        target[...] = Tensor._of(value).numpy()


def check_writes(
    program: Program, leaves: Sequence[Any], built_in: Sequence[HostArray] = ()
) -> None:
    """A def sees its inputs as separate arrays, so one that it changes must be separate."""
    shared = [_object(x, leaves) for x in program.sources if x.kind in ("argument", "capture")]
    shared += built_in
    for source, _ in program.writes:
        target = _object(source, leaves)
        if isinstance(target, Tensor):
            clashes = sum(
                isinstance(x, Tensor) and views.root(x) is views.root(target) for x in shared
            )
        elif not target.flags.writeable:
            raise InvalidValue(f"the function changes {quote(source.label)}, which is read-only")
        else:
            clashes = sum(isinstance(x, np.ndarray) and np.shares_memory(x, target) for x in shared)
        if clashes > 1:
            raise TraceError(
                f"the function changes {quote(source.label)} in place, but that shares memory with "
                "another of its inputs; pass a .copy()"
            )
