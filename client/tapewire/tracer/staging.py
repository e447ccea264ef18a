"""Running Python under a trace, and turning what it recorded into a `StagedDef`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from tapewire import tree
from tapewire.errors import Error, TraceError
from tapewire.ir import dims
from tapewire.ir.connectivity import members, propagate
from tapewire.ir.definition import Definition
from tapewire.ir.graph import Node, is_name, live_nodes
from tapewire.remote import sites
from tapewire.tracer import naming, primitives
from tapewire.tracer.checking import with_checks
from tapewire.tracer.context import context, entered
from tapewire.tracer.layouts import root
from tapewire.tracer.numbers import Number
from tapewire.tracer.placement import LateParallel, implied_device
from tapewire.tracer.program import StagedDef
from tapewire.tracer.refusals import standing
from tapewire.tracer.scalars import Scalar
from tapewire.tracer.sources import (
    Argument,
    EarlierResult,
    FeedTensor,
    FixedResult,
    Given,
    NumberResult,
    Output,
    Result,
)
from tapewire.tracer.tensor import Tensor
from tapewire.tracer.trace import Trace, identity
from tapewire.tracer.view_steps import ViewStep, are_apart
from tapewire.wire import commands as c

_Steps = tuple[ViewStep, ...] | None


class WithChanges(NamedTuple):
    """A function's result, together with the values that it stored in containers or state.

    Each key of `changes` is a serial number and a name, from which the def's outputs are labelled.
    """

    returned: Any
    changes: dict[tuple[int, str], Any]


def stage(trace: Trace, name: str, run: Callable[[], Any]) -> StagedDef:
    """Call `run` under `trace`, and return the staged def of what it recorded.

    `run` makes the trace's arguments and calls the function. An error gets the user's line.
    """
    # A `check_numerics` around the call applies to that call, and must not be built into the def.
    checking, context.checks_numerics = context.checks_numerics, False
    try:
        with entered(trace):
            with standing(trace.shared.home):
                returned = run()
            for holds, message in trace.shared.flow.assumptions:
                if not holds():
                    raise TraceError(message)
            return _finish(trace, name if is_name(name) else "function", returned)
    except Error as error:
        sites.locate(error, sites.last_in(error.__traceback__) or sites.here())
        raise
    finally:
        context.checks_numerics = checking
        # The trace lasts until it is collected, and must not keep these tensors alive so long.
        trace.shared.leaves, trace.shared.captured = (), []


def as_output(trace: Trace, leaf: Any) -> Tensor | None:
    """The traced value of a result's leaf, or None if it is not array-like."""
    if isinstance(leaf, Tensor):
        return trace.local(leaf)
    if isinstance(leaf, Scalar) and type(leaf) is not Number:
        return primitives.tensor(leaf)
    return trace.constant(leaf) if isinstance(leaf, np.ndarray | np.generic) else None


class _Results:
    """The description of each leaf of a function's result, and the outputs that those need."""

    def __init__(self, trace: Trace, leaves: Sequence[Any], labels: Sequence[str]) -> None:
        self._trace = trace
        self.outputs: list[tuple[str, str]] = []
        """For each output of the def, the label that it should get and the name of its value."""
        self._bases: dict[int, Given | EarlierResult] = {
            key if x.is_variable else id(x.tensor): x.source for key, x in trace.shadows.items()
        }
        """By identity, the arrays that the caller has too, so that a result can be their view."""
        tensors = [as_output(trace, leaf) for leaf in leaves]
        for i, x in enumerate(tensors):
            if x is not None and x._view is None:
                self._bases.setdefault(id(x), EarlierResult(i))
        self._siblings: dict[int, list[tuple[int, _Steps]]] = {}
        """By the id of any other base, the position and steps of each result that views it."""
        self.has_copies = any(x is not None and id(root(x)) in trace.shared.copies for x in tensors)
        self.results = [*map(self._describe, range(len(leaves)), leaves, tensors, labels)]
        for i, result in enumerate(self.results):
            if (
                type(result) is Output
                and result.steps
                and any(step.operands for step in result.steps)
            ):
                self.results[i] = replace(result, steps=self._exported(result.steps))

    def _output(self, label: str, tensor: Tensor) -> int:
        self.outputs.append((label, self._trace.name(tensor)))
        return len(self.outputs) - 1

    def _describe(self, i: int, leaf: Any, tensor: Tensor | None, label: str) -> Result:
        """Classify the leaf at position `i`, and for a view find its base."""
        if type(leaf) is Number:
            return NumberResult(leaf._slot) if leaf._is_live() else FixedResult(leaf._pin())
        if tensor is None:
            return FixedResult(leaf)
        result = Output(self._output(label, tensor), tensor._dense)
        if not tensor.ndim:
            return result
        view, top = tensor._view, root(tensor)
        steps: _Steps
        if view is None:
            steps = ()
        elif view.base is top:
            steps = view.steps
        else:  # its base may or may not be a view of the root, so no steps lead from there
            steps = None
        if (base := self._bases.get(identity(top))) is None:
            return replace(result, base=self._overlapping(i, top, steps))
        is_itself = type(base) is EarlierResult and base.position == i
        return result if is_itself else replace(result, base=base, steps=steps)

    def _overlapping(self, i: int, base: Tensor, steps: _Steps) -> EarlierResult | None:
        """Find an earlier result that may overlap this one, where the caller lacks their base.

        A write to one of the two is then an error, or makes any later use of the other an error.
        """
        siblings = self._siblings.setdefault(id(base), [])
        first = next((j for j, x in siblings if not are_apart(x, steps)), None)
        siblings.append((i, steps))
        return None if first is None else EarlierResult(first)

    def _exported(self, steps: Sequence[ViewStep]) -> tuple[ViewStep, ...] | None:
        """Return the steps of a view at traced offsets, with those offsets as extra outputs.

        Only an eager op's def, which records no lines, may gain outputs for this. Others get None.
        """
        if self._trace.shared.records_lines:
            return None
        return tuple(
            x._replace(operands=tuple(self._output("start", t) for t in x.operands)) for x in steps
        )


def _labels(result: Any, prefix: str = "") -> list[str]:
    """Return a label for each leaf of a result, from its path in the tree."""
    if type(result) is not WithChanges:
        return [path or "output" for path in tree.paths(tree.flatten(result)[1], prefix)]
    stored = [_labels(x, f"{name}.changed") for (_, name), x in result.changes.items()]
    return [label for labels in (_labels(result.returned), *stored) for label in labels]


def floats_on_the_way(
    trace: Trace, nodes: Sequence[Node], inputs: Sequence[str], outputs: Sequence[str]
) -> list[tuple[int, sites.Site | None]]:
    """The positions of the inputs whose gradients pass through a `float(t)`, with its line."""
    if not trace.floats:
        return []
    types, floats = trace.builder.types, [*trace.floats]
    before = propagate(nodes, types, {x: 1 << i for i, x in enumerate(inputs)})
    after = propagate(nodes, types, {x: 1 << i for i, x in enumerate(floats)})
    used = [floats[i] for x in outputs for i in members(after.get(x, 0))]
    return [(i, trace.floats[x]) for x in used for i in members(before.get(x, 0))]


def _finish(trace: Trace, name: str, returned: Any) -> StagedDef:
    """Collect the outputs, writes and feed uses of a trace, drop dead code, and build its def."""
    leaves, structure = tree.flatten(returned)
    described = _Results(trace, leaves, _labels(returned))
    results, outputs = described.results, described.outputs

    writes, updates = [], {}
    for tensor, original, source, is_variable in trace.shadows.values():
        now = trace.name(tensor)
        if now == original:
            continue
        if is_variable:
            updates[original] = now
        else:
            writes.append((source, len(outputs)))
            outputs.append((f"{source.label}.changed", now))
    if trace.shared.token is not None:
        outputs.append(("printed", trace.name(trace.shared.token)))
    returned_count = len(outputs)
    puts = []
    for put in trace.puts:
        places = range(len(outputs), len(outputs) + len(put.names))
        puts.append(c.Put(put.feed, put.timeout_ms, tuple(places)))
        outputs += [(f"{put.feed}.enqueued", value) for value in put.names]

    nodes = live_nodes(trace.builder.nodes, [*(x for _, x in outputs), *updates.values()])
    used = {x for node in nodes for x in node.inputs}.union(x for _, x in outputs)
    inputs = [
        x
        for x, source in trace.sources.items()
        if x in used
        or (isinstance(source, Argument | FeedTensor) and x not in trace.shared.optional)
        or dims.names(trace.builder.types[x].shape)
    ]
    builder, finals, names = naming.write(trace, nodes, inputs, outputs)
    lines: list[sites.Site | None] = []
    graph = builder.finish(finals)
    graph = with_checks(graph, trace.shared.checked) if trace.shared.checked else graph
    graph = naming.numbered(graph, trace.sites, lines)
    updates = {names[old]: names[new] for old, new in updates.items()}
    position = {x: i for i, x in enumerate(inputs)}
    program = StagedDef(
        definition=Definition(name, graph, updates),
        sources=[trace.sources[x] for x in inputs],
        sites=lines,
        is_eager=not trace.shared.records_lines,
        structure=structure,
        results=results,
        writes=writes,
        returned_count=returned_count,
        takes=tuple(
            c.Take(x.feed, x.timeout_ms, tuple(map(position.__getitem__, x.names)))
            for x in trace.takes
        ),
        puts=tuple(puts),
        sessions=[use.session for use in (*trace.takes, *trace.puts)],
        host=trace.host,
        pins=trace.shared.pins,
        layout_matters=(trace.shared.writes and trace.shared.regroups) or described.has_copies,
    )
    program.floats = floats_on_the_way(trace, nodes, inputs, [x for _, x in outputs])
    if trace.shared.counts:
        if {trace.component_count()} != trace.shared.counts:
            error = LateParallel(
                "the function uses a parallel tensor only after it has needed the number of "
                "components; call it inside `with` that parallel device"
            )
            error.device = implied_device([*trace.shared.leaves, *trace.shared.captured])
            raise error
        program.placed_for = program.placing(trace.shared.leaves)
    return program
