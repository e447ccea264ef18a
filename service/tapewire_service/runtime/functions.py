"""Registered defs, with the plans and the derivatives that are made from them on first need."""

from __future__ import annotations

import hashlib
import threading
import weakref
from collections.abc import Callable, Collection, Sequence
from functools import cached_property
from typing import NamedTuple

from tapewire.errors import Error, NotFound, quote
from tapewire.ir import types
from tapewire.ir.connectivity import dependencies, members
from tapewire.ir.control import graphs_of, walk
from tapewire.ir.definition import Definition, from_json
from tapewire.ir.graph import Graph
from tapewire.ir.ops import VIEWS
from tapewire.ir.types import TensorType
from tapewire.lru import Lru
from tapewire_service.autodiff.reverse import expand
from tapewire_service.autodiff.split import Split
from tapewire_service.compiler.plan import Plan
from tapewire_service.compiler.supervisor import Supervisor
from tapewire_service.devices.base import Device
from tapewire_service.kernels.updates import IN_PLACE
from tapewire_service.runtime.memory import Buffer, Meter
from tapewire_service.runtime.promise import running


class Loan(NamedTuple):
    """The inputs that a call may change from its start, and how it asks for others at its end."""

    borrowed: tuple[int, ...]
    claim: Callable[[Sequence[int]], Collection[int]]


NO_LOAN = Loan((), lambda positions: ())


class Function:
    def __init__(self, definition: Definition, source: str | None = None) -> None:
        """A derived def has the id of the `source` to whose nodes its origins refer."""
        self.definition, self.source = definition, source
        self.graph = definition._graph
        positions = {name: i for i, name in enumerate(self.graph.inputs)}
        self.updated = tuple(positions[name] for name in definition._updates)
        """The positions of the inputs that it stores to. A plan returns their new values last."""
        self.has_brief_plans = False
        self._admitted: tuple[TensorType | None, ...] | None = None
        self._plans: Lru[tuple[object, ...], Plan] = Lru(64)
        self._derivatives: Lru[int, Derivative] = Lru(16)

    @cached_property
    def dependencies(self) -> tuple[int, ...]:
        return dependencies(self.graph)

    @cached_property
    def _expanded(self) -> Graph:
        graph = expand(self.graph)
        outputs = (*graph.outputs, *self.definition._updates.values())
        return Graph(graph.inputs, graph.nodes, outputs, graph.types)

    def bind(self, given: Sequence[TensorType | None]) -> dict[str, int]:
        """Check the inputs whose types are known, and return the dims that they bind."""
        return types.bind(
            (f"input {quote(name)}", self.graph.types[name], type_)
            for name, type_ in zip(self.graph.inputs, given, strict=True)
            if type_ is not None
        )

    def admit(self, given: tuple[TensorType | None, ...]) -> None:
        """Only check them."""
        if given != self._admitted:
            self.bind(given)
            self._admitted = given

    @cached_property
    def patched(self) -> tuple[int, ...]:
        """The updated inputs of which the def replaces parts, which it may do in place.

        Readers of a variable wait while that goes on, so a def that may never end has none.
        """
        graph = self.graph
        if any(node.op == "while" for node in walk(graph)):
            return ()
        roots, sparse, found = {name: name for name in graph.inputs}, set[str](), set[str]()
        for node in graph.nodes:
            inner = [x for nested in graphs_of(node).values() for x in walk(nested)]
            if node.op in IN_PLACE:
                sparse.add(node.outputs[0])
                found.add(roots.get(node.inputs[0], ""))
            elif any(x.op in IN_PLACE for x in inner) or (
                node.op == "add" and not sparse.isdisjoint(node.inputs)
            ):
                found.update(roots.get(x, "") for x in node.inputs)
            elif (node.op in VIEWS or node.op == "reassign") and node.inputs[-1] in roots:
                roots[node.outputs[0]] = roots[node.inputs[-1]]
        return tuple(i for i in self.updated if graph.inputs[i] in found)

    def plan(
        self, given: Sequence[TensorType], device: Device, borrowed: tuple[int, ...] = ()
    ) -> Plan:
        key = (device, borrowed, *given)
        if (plan := self._plans.get(key)) is None:
            plan = device.compile(self._expanded, self.bind(given), self.updated, borrowed)
            self._plans.put(key, plan)
            self.has_brief_plans |= plan.is_brief and device.is_host and not self.updated
        return plan

    def brief_plan(self, given: Sequence[TensorType], device: Device) -> Plan | None:
        """The plan, if it has been compiled, and the call can neither wait nor take long."""
        plan = self._plans.get((device, (), *given))
        return plan if plan is not None and plan.is_brief and device.is_host else None

    def run(
        self,
        inputs: Sequence[Buffer],
        device: Device,
        meter: Meter,
        loan: Loan = NO_LOAN,
        plan: Plan | None = None,
    ) -> list[Buffer]:
        """It may change the inputs on `loan`, unless it fails or is cancelled."""
        borrowed, claim = loan
        plan = plan or self.plan([x.type for x in inputs], device, borrowed)
        meter.admit(size := plan.peak_bytes, device)
        arrays, buffers = [], {}  # an output may be an input, or come twice
        for x in inputs:
            x = x if x.device is device else x.on(device, meter)
            arrays.append(x.array)
            buffers[id(x.array)] = x
        lent = [arrays[i] for i in borrowed] if borrowed else ()
        boss = Supervisor(running.check, lambda more: meter.admit(size + more, device), lent, claim)
        try:
            results = device.run(plan, arrays, boss)
            if not boss.is_final:
                boss.check()
        except BaseException as error:
            device.undo(boss)
            if isinstance(error, Error):
                error._function = self.source
            raise
        if plan.kernels:
            meter.launched(plan.kernels)
        outputs = []
        for array, type_ in zip(results, plan.output_types, strict=True):
            if (key := id(array)) not in buffers:
                type_ = type_ if type_.shape == array.shape else type_._replace(shape=array.shape)
                buffers[key] = Buffer(array, type_, device, meter)
            outputs.append(buffers[key])
        return outputs

    def derivative(self, wrt: int) -> Derivative:
        """`wrt` has a bit for each input."""
        return self._derivatives.fetch(
            wrt, lambda: Derivative(self.definition, wrt, self.source or self.definition.id)
        )


class Derivative:
    """A def's forward function, and a backward one for each choice of seeds and gradients."""

    def __init__(self, definition: Definition, wrt: int, source: str) -> None:
        self.split = Split(definition, members(wrt))
        self.forward = Function(self.split.forward, source)
        graph = self.forward.graph
        places = {name: i for i, name in reversed([*enumerate((*graph.inputs, *graph.outputs))])}
        self.saved = tuple(places[name] for name in self.split.saved)
        """What the backward function reads, as positions in the forward inputs and outputs."""
        self._backwards: Lru[tuple[int, int], Function] = Lru(16)

    def backward(self, seeded: int, wrt: int) -> Function:
        return self._backwards.fetch(
            (seeded, wrt),
            lambda: Function(
                self.split.backward(members(seeded), members(wrt)), self.forward.source
            ),
        )


class Registry:
    """Functions by id. One stays while a session holds it, or while it is among the most recent."""

    def __init__(self, capacity: int = 4096) -> None:
        self._lock = threading.Lock()
        self._live: weakref.WeakValueDictionary[str, Function] = weakref.WeakValueDictionary()
        self._kept: Lru[str, Function] = Lru(capacity)
        self._recent: Lru[str, Function] = Lru(256)  # apart, so that streams cannot evict the kept

    def register(self, text: bytes, keep: bool) -> Function:
        """`keep` is for a client that will come back with the id alone."""
        function = self._live.get(hashlib.sha256(text).hexdigest()) or Function(from_json(text))
        key = function.definition.id
        with self._lock:
            function = self._live.setdefault(key, function)
        return (self._kept if keep else self._recent).put(key, function)

    def get(self, key: str) -> Function:
        function = self._kept.get(key) or self._live.get(key)
        if function is None:
            raise NotFound(f"there is no function {quote(key)}; register its def")
        return function

    def delete(self, key: str) -> None:
        """Sessions that hold the function go on using it."""
        self.get(key)
        self._kept.pop(key)
        self._recent.pop(key)
        with self._lock:
            self._live.pop(key, None)

    def all(self) -> list[Function]:
        with self._lock:
            return [function for _, function in sorted(self._live.items())]
