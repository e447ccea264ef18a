"""A plan: a def at fixed shapes, as one straight-line Python function.

Every identifier in the source is made here, and all else (attrs, shapes, constants) reaches it
through its namespace, so nothing that a client wrote is ever compiled.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np

from tapewire.errors import Error
from tapewire.ir.builder import specialize
from tapewire.ir.dtypes import INT64
from tapewire.ir.graph import Graph, Node
from tapewire.ir.types import TensorType
from tapewire_service.compiler.kernel import Launch
from tapewire_service.compiler.schedule import ExponentCheck, Policy, Schedule, schedule
from tapewire_service.compiler.simplify import simplify
from tapewire_service.kernels.table import KERNELS, check_exponent


class Backend(Protocol):
    """What a device gives the compiler."""

    xp: Any
    policy: Policy

    def launchers(self, launches: Sequence[Launch]) -> list[Callable[..., None]]:
        """For each launch, a function of the parameters, the loads' arrays and the stores'."""


@dataclass(frozen=True)
class Plan:
    output_types: tuple[TensorType, ...]
    passed: tuple[int | None, ...]
    """For each output that is simply one of the inputs, that input's position."""
    peak_bytes: int
    """The most that its results and intermediates hold at once."""
    kernels: int
    source: str
    _function: Callable[..., tuple[Any, ...]]
    _origins: Sequence[int | None]  # by line of the source

    def run(self, arrays: Sequence[Any]) -> tuple[Any, ...]:
        """The inputs must be C-contiguous, and the outputs are."""
        try:
            return self._function(*arrays)
        except Error as error:
            if error.__traceback__ and (inside := error.__traceback__.tb_next):
                error._node = self._origins[inside.tb_lineno - 1]
            raise


def compile_plan(graph: Graph, sizes: Mapping[str, int], backend: Backend) -> Plan:
    """Compile a graph without `gradient` nodes, for these sizes of its named dims."""
    graph = specialize(graph, sizes)
    graph = simplify(graph)
    return _Writer(schedule(graph, backend.policy), backend).plan()


class _Line(NamedTuple):
    code: str
    reads: Sequence[str]
    makes: Sequence[str]
    origin: int | None


class _Writer:
    def __init__(self, steps: Schedule, backend: Backend) -> None:
        self._schedule, self._backend = steps, backend
        self._graph, self._layouts = steps.graph, steps.layouts
        self._namespace: dict[str, Any] = {"xp": backend.xp, "empty": backend.xp.empty}
        self._symbols = {name: f"v{i}" for i, name in enumerate(steps.graph.inputs)}
        self._views: dict[str, Node] = {}  # not written until something reads them
        self._lines: list[_Line] = []

    def _global(self, value: Any) -> str:
        symbol = f"g{len(self._namespace)}"
        self._namespace[symbol] = value
        return symbol

    def _local(self, name: str) -> str:
        return self._symbols.setdefault(name, f"v{len(self._symbols)}")

    def _read(self, name: str) -> str:
        """The value's symbol, after writing the views that lead to it."""
        unwritten, earliest = [], name
        while earliest in self._views:
            unwritten.append(self._views.pop(earliest))
            earliest = unwritten[-1].inputs[0]
        for view in reversed(unwritten):
            self._call(view)
        return self._symbols[name]

    def _call(self, node: Node) -> None:
        xp, (name,) = self._backend.xp, node.outputs
        kernel = partial(KERNELS[node.op], xp, **node.attrs)
        operands = [self._read(operand) for operand in node.inputs]
        is_view = self._layouts[name].base != name
        if node.op == "constant" or (is_view and operands[0] in self._namespace):
            self._symbols[name] = self._global(kernel(*map(self._namespace.get, operands)))
            return
        call = f"{self._global(kernel)}({', '.join(operands)})"
        if not is_view:  # what is stored must be a dense array, and never a NumPy scalar
            call = f"xp.asarray({call}, order='C')"
        self._lines.append(_Line(f"{self._local(name)} = {call}", node.inputs, [name], node.origin))

    def _allocate(self, name: str) -> str:
        dtype, shape = self._graph.types[name]
        return f"{self._local(name)} = empty({self._global(shape)}, {self._global(dtype)})"

    def _launch(self, launch: Launch, launcher: Callable[..., None]) -> None:
        parameters = self._global(self._backend.xp.asarray(np.array(launch.parameters, INT64)))
        allocations = [self._allocate(name) for name in launch.stores]
        arrays = ", ".join(self._symbols[name] for name in (*launch.reads, *launch.stores))
        code = "; ".join([*allocations, f"{self._global(launcher)}({parameters}, {arrays})"])
        self._lines.append(_Line(code, launch.reads, launch.stores, launch.origin))

    def _result(self, name: str) -> str:
        """A result may share all of another array, but must not keep a larger one alive."""
        layout = self._layouts[name]
        whole = math.prod(layout.shape) == math.prod(self._layouts[layout.base].shape)
        symbol = self._read(name)
        return symbol if whole and layout.is_dense() else f"{symbol}.copy()"

    def plan(self) -> Plan:
        launchers = iter(self._backend.launchers(self._schedule.launches))
        for step in self._schedule.steps:
            if isinstance(step, Launch):
                self._launch(step, next(launchers))
            elif isinstance(step, ExponentCheck):
                code = f"{self._global(check_exponent)}(xp, {self._read(step.exponent)})"
                self._lines.append(_Line(code, [step.exponent], [], step.origin))
            elif step.op == "empty":
                self._lines.append(_Line(self._allocate(step.outputs[0]), [], step.outputs, None))
            elif self._layouts[step.outputs[0]].base != step.outputs[0]:
                self._views[step.outputs[0]] = step
            else:
                self._call(step)

        graph = self._graph
        results = [self._result(name) for name in graph.outputs]
        self._lines.append(
            _Line(f"return ({''.join(f'{x}, ' for x in results)})", graph.outputs, [], None)
        )
        types = graph.types_of(graph.outputs)
        copied = sum(t.nbytes for t, x in zip(types, results, strict=True) if x.endswith(")"))
        body, peak = self._with_releases(copied)
        header = f"def plan({', '.join(self._symbols[name] for name in graph.inputs)}):"
        source = "\n    ".join([header, *body])
        exec(compile(source, "<tapewire plan>", "exec"), self._namespace)
        origins = [None, *(line.origin for line in self._lines)]
        kernels = len(self._schedule.launches)
        positions = {name: i for i, name in enumerate(graph.inputs)}
        passed = tuple(map(positions.get, graph.outputs))
        return Plan(types, passed, peak, kernels, source, self._namespace.pop("plan"), origins)

    def _with_releases(self, copied: int) -> tuple[list[str], int]:
        """The lines, each dropping what it was the last to need; and the peak that this leaves."""
        last_use: dict[str, int] = {}
        for index, line in enumerate(self._lines):
            for name in (*line.reads, *line.makes):
                last_use[name] = last_use[self._layouts[name].base] = index
        dying: dict[int, list[str]] = {}
        for name in (name for line in self._lines for name in line.makes):
            dying.setdefault(last_use[name], []).append(name)

        def weight(names: Sequence[str]) -> int:
            return sum(self._graph.types[x].nbytes for x in names if self._layouts[x].base == x)

        body, live, peak = [], 0, 0
        for index, line in enumerate(self._lines[:-1]):
            live += weight(line.makes)
            peak = max(peak, live)
            dead = dying.get(index, [])
            live -= weight(dead)
            body.append("".join([line.code, *(f"; del {self._symbols[x]}" for x in dead)]))
        return [*body, self._lines[-1].code], max(peak, live + copied)
