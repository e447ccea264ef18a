"""Grouping elementwise nodes into regions, each of which becomes one kernel."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from tapewire.ir.graph import Graph, Node
from tapewire_service.compiler.layout import Layout

# These keep a kernel's compile time, argument list and use of registers small.
MAX_NODES, MAX_ARRAYS = 96, 24


@dataclass(eq=False)
class Region:
    """Nodes of one shape that run together, in the place of the last."""

    place: int
    nodes: list[Node] = field(default_factory=list)
    reads: set[str] = field(default_factory=set)
    stores: list[str] = field(default_factory=list)
    """The values that something outside reads."""


def fuse(
    graph: Graph, layouts: Mapping[str, Layout], fusable: Callable[[Node], bool]
) -> list[Node | Region]:
    """The graph's steps in order, in time linear in its size.

    Going backwards, a node joins the region that first needs its value, unless that region reads
    it through a view. Its other readers all run later, so regions cannot form a cycle.
    """
    steps: dict[int, Node | Region] = {}
    readers: dict[str, set[int]] = {name: {len(graph.nodes)} for name in graph.outputs}
    viewers: dict[str, set[int]] = {}  # the places that read a base through some view
    for name in graph.outputs:
        viewers.setdefault(layouts[name].base, set()).add(len(graph.nodes))

    for place in reversed(range(len(graph.nodes))):
        node = graph.nodes[place]
        name = node.outputs[0]
        if not fusable(node):
            steps[place] = node
            if layouts[name].base != name:
                continue  # a view reads nothing itself
        else:
            direct, indirect = readers.get(name, set()), viewers.get(name, set())
            first = min(direct | indirect)
            region = steps.get(first)
            if not isinstance(region, Region) or first in indirect or _is_full(region):
                region = steps[place] = Region(place)
            region.nodes.append(node)
            region.reads.discard(name)
            region.reads.update(node.inputs)
            place = region.place
            if direct | indirect != {place}:
                region.stores.append(name)
        for operand in node.inputs:
            base = layouts[operand].base
            (readers if base == operand else viewers).setdefault(base, set()).add(place)

    for step in steps.values():
        if isinstance(step, Region):
            step.nodes.reverse()
    return [steps[place] for place in sorted(steps)]


def _is_full(region: Region) -> bool:
    return len(region.nodes) >= MAX_NODES or len(region.reads) + len(region.stores) >= MAX_ARRAYS
