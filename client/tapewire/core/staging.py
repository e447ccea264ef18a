"""Running Python under a trace, and turning what it recorded into a program."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tapewire import tree
from tapewire.core.context import entered
from tapewire.core.numbers import Number
from tapewire.core.program import Program, Result
from tapewire.core.scalars import Scalar
from tapewire.core.tensor import Tensor
from tapewire.core.trace import Trace, identity
from tapewire.errors import Error
from tapewire.ir import dtypes
from tapewire.ir.builder import Builder
from tapewire.ir.definition import Definition
from tapewire.ir.graph import Node, is_name, live_nodes
from tapewire.remote import sites
from tapewire.wire import commands as c


class WithChanges(NamedTuple):
    """A function's result, and what it stored in its arguments' containers, by (number, name)."""

    returned: Any
    changes: dict[tuple[int, str], Any]


def stage(trace: Trace, name: str, run: Callable[[], Any]) -> Program:
    """`run` makes the trace's arguments and calls the function."""
    try:
        with entered(trace):
            return _finish(trace, name if is_name(name) else "function", run())
    except Error as error:
        sites.locate(error, sites.last_in(error.__traceback__) or sites.here())
        raise


def as_output(trace: Trace, leaf: Any) -> Tensor | None:
    """The traced value of a result's leaf, or None if it is not array-like."""
    if isinstance(leaf, Tensor):
        return trace.local(leaf)
    if isinstance(leaf, Scalar) and type(leaf) is not Number:
        return leaf._as_tensor(dtypes.of(leaf._kind))
    return trace.constant(leaf) if isinstance(leaf, np.ndarray | np.generic) else None


def _result(trace: Trace, leaf: Any, outputs: list[tuple[str, str]], label: str) -> Result:
    if type(leaf) is Number:
        return Result("number", leaf._slot) if leaf._is_live() else Result("fixed", leaf._pin())
    tensor = as_output(trace, leaf)
    if tensor is None:
        return Result("fixed", leaf)
    outputs.append((label, trace.name(tensor)))
    result = Result("output", len(outputs) - 1, tensor._dense)
    view = tensor._view
    base = view.base if view else tensor
    for key, shadow in trace.shadows.items() if tensor.ndim else ():
        if (
            key == identity(base)
            if base._is_variable
            else shadow.tensor is base and not shadow.is_variable
        ):
            return result._replace(
                base=trace.sources[shadow.input], steps=view.steps if view else ()
            )
    return result


def _labels(result: Any, prefix: str = "") -> list[str]:
    if type(result) is not WithChanges:
        return [path or "output" for path in tree.paths(tree.flatten(result)[1], prefix)]
    stored = [_labels(x, f"{name}.changed") for (_, name), x in result.changes.items()]
    return [label for labels in (_labels(result.returned), *stored) for label in labels]


def _finish(trace: Trace, name: str, returned: Any) -> Program:
    leaves, structure = tree.flatten(returned)
    outputs: list[tuple[str, str]] = []  # (the name that it should get, its value)
    labels = _labels(returned)
    results = [_result(trace, leaf, outputs, x) for leaf, x in zip(leaves, labels, strict=True)]

    writes, updates = [], {}
    for tensor, original, is_variable in trace.shadows.values():
        if (now := trace.name(tensor)) != original and is_variable:
            updates[original] = now
        elif now != original:
            writes.append((trace.sources[original], len(outputs)))
            outputs.append((f"{trace.sources[original].label}.changed", now))
    kept, puts = len(outputs), []
    for put in trace.puts:
        places = range(len(outputs), len(outputs) + len(put.names))
        puts.append(c.Put(put.feed, put.timeout_ms, tuple(places)))
        outputs += [(f"{put.feed}.enqueued", value) for value in put.names]

    nodes = live_nodes(trace.builder.nodes, [*(x for _, x in outputs), *updates.values()])
    used = {x for node in nodes for x in node.inputs}.union(x for _, x in outputs)
    inputs = [
        x for x, source in trace.sources.items() if x in used or source.kind in ("argument", "feed")
    ]
    writer = _Writer(trace, nodes, inputs, outputs)
    updates = {writer.names[old]: writer.names[new] for old, new in updates.items()}
    position = {x: i for i, x in enumerate(inputs)}
    return Program(
        definition=Definition(name, writer.graph, updates),
        sources=[trace.sources[x] for x in inputs],
        sites=writer.sites,
        structure=structure,
        results=results,
        writes=writes,
        kept=kept,
        takes=tuple(
            c.Take(x.feed, x.timeout_ms, tuple(map(position.__getitem__, x.names)))
            for x in trace.takes
        ),
        puts=tuple(puts),
        sessions=[use.session for use in (*trace.takes, *trace.puts)],
        host=trace.host,
        pins=trace.pins,
        layout_matters=trace.writes and trace.regroups,
    )


class _Writer:
    """Copies the live nodes under their final names, so that dead code changes no id."""

    def __init__(
        self,
        trace: Trace,
        nodes: Sequence[Node],
        inputs: Sequence[str],
        outputs: Sequence[tuple[str, str]],
    ) -> None:
        self._builder = builder = Builder()
        self.names: dict[str, str] = {}
        self.sites: list[sites.Site | None] = []
        # Where two want one name, arguments come first, then outputs, then captures.
        for value in inputs:
            if trace.sources[value].kind in ("argument", "number"):
                self.names[value] = self._claim(trace.sources[value].label, "input")
        finals = [self._claim(label, "output") for label, _ in outputs]
        for value in inputs:
            if value not in self.names:
                self.names[value] = self._claim(trace.sources[value].label, "input")
            builder.input(self.names[value], trace.builder.types[value])

        wanted = {
            value: final for final, (_, value) in reversed([*zip(finals, outputs, strict=True)])
        }
        distinct = _told_apart(nodes)
        for node in nodes:
            operands = [self.names[x] for x in node.inputs]
            if node.op == "identity" and node.outputs[0] not in distinct:
                self.names[node.outputs[0]] = operands[0]
                continue
            names = [wanted.get(x) or builder.fresh() for x in node.outputs]
            self.names.update(
                zip(node.outputs, builder.add(node.op, operands, node.attrs, names), strict=True)
            )
            self.sites.append(trace.sites[node.origin])
        for final, (_, value) in zip(finals, outputs, strict=True):
            if self.names[value] != final:
                builder.add("identity", [self.names[value]], {}, [final])
        self.graph = builder.finish(finals)

    def _claim(self, label: str, fallback: str) -> str:
        return self._builder.reserve(label if is_name(label) else fallback)


def _told_apart(nodes: Iterable[Node]) -> set[str]:
    """Values that a gradient must tell from their copies."""
    return {x for node in nodes if node.op == "gradient" for x in node.inputs}
