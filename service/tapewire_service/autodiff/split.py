"""Splitting a def into a forward def and a backward def, for a tape to run apart."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tapewire.ir import dims
from tapewire.ir.builder import Builder
from tapewire.ir.connectivity import propagate
from tapewire.ir.definition import Definition
from tapewire.ir.graph import Graph, live_nodes
from tapewire.ir.literal import Constant
from tapewire.ir.ops import VIEWS
from tapewire_service.autodiff.reverse import expand, sweep

# The backward def repeats these rather than have them saved. A slice is saved, as it may be a
# small part of something that could otherwise be freed.
_FREE = (VIEWS - {"slice"}) | {"constant", "dim", "iota"}


class Split:
    """The derivative of a def with respect to the inputs at the positions `wrt`.

    `forward` returns the def's outputs, then the intermediates that the backward pass reads.
    `saved` names all that it reads, among the forward def's inputs and outputs.
    """

    def __init__(self, definition: Definition, wrt: Sequence[int]) -> None:
        graph = expand(definition._graph)
        self._name = definition._name
        active = propagate(graph.nodes, graph.types, {graph.inputs[i]: 1 for i in wrt})
        self.seeded = tuple(j for j, name in enumerate(graph.outputs) if name in active)
        """The positions of the def's own outputs that are connected to those inputs."""

        builder = Builder.extending(graph)
        saved = _reads(graph, self.seeded, wrt)
        if unbound := _unbound_dims(graph, saved):
            # A def learns its named dims from its inputs. An empty tensor carries them for free.
            builder.origin = 0
            nothing = builder.add("constant", [], {"value": Constant.of(np.array(False))})
            shape = (0, *map(dims.named, unbound))
            saved += builder.add("broadcast", nothing, {"shape": shape}, [builder.unique("dims")])
        visible = {*graph.inputs, *graph.outputs}
        outputs = [*graph.outputs, *(name for name in saved if name not in visible)]
        self.saved = tuple(saved)
        self.forward = Definition(
            _titled(self._name, "forward"), builder.finish(outputs), definition._updates
        )

    def backward(self, seeded: Sequence[int], wrt: Sequence[int]) -> Definition:
        """The def from `saved` and the cotangents of some forward outputs, to inputs' gradients.

        An outer tape seeds intermediates too. What that needs beyond `saved` is recomputed.
        """
        builder, cotangents, gradients = _joint(self.forward._graph, seeded, wrt)
        graph = builder.extract([*self.saved, *cotangents], gradients)
        return Definition(_titled(self._name, "backward"), graph)


def _titled(name: str, role: str) -> str:
    return f"{name[-200:]}.{role}"


def _joint(
    graph: Graph, seeded: Sequence[int], wrt: Sequence[int]
) -> tuple[Builder, list[str], list[str]]:
    """The graph with its reverse sweep appended, the cotangent inputs, and the gradients."""
    builder = Builder.extending(graph)
    targets, sources = [graph.outputs[j] for j in seeded], [graph.inputs[i] for i in wrt]
    cotangents = [builder.input(builder.unique(f"d.{y}"), graph.types[y]) for y in targets]
    found = sweep(builder, graph.nodes, zip(targets, cotangents, strict=True), sources)
    gradients = [
        builder.add("identity", [g], {}, [builder.unique(f"d.{x}")])[0]
        for x, g in zip(sources, found, strict=True)
    ]
    return builder, cotangents, gradients


def _reads(graph: Graph, seeded: Sequence[int], wrt: Sequence[int]) -> list[str]:
    """The forward values that the backward pass reads, in the order in which they are made."""
    builder, _, gradients = _joint(graph, seeded, wrt)
    costly = [name for node in graph.nodes if node.op not in _FREE for name in node.outputs]
    candidates = [*graph.inputs, *costly]
    read = {x for node in live_nodes(builder.nodes, gradients, candidates) for x in node.inputs}
    return [name for name in candidates if name in read]


def _unbound_dims(graph: Graph, saved: Sequence[str]) -> list[str]:
    declared = dims.names(dim for type_ in graph.types_of(graph.inputs) for dim in type_.shape)
    bound = {dims.name_of(dim) for type_ in graph.types_of(saved) for dim in type_.shape}
    return sorted(declared - bound)
