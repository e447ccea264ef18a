"""Choosing a plan's steps: which regions become kernels, and what is left to the array module."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from tapewire.ir.elementwise import POINTWISE
from tapewire.ir.graph import Graph, Node
from tapewire_service.compiler.expressions import NOT_IN_NUMPY
from tapewire_service.compiler.fusion import Region, fuse
from tapewire_service.compiler.kernel import Launch, lower
from tapewire_service.compiler.layout import Layout, lay_out


class Policy(NamedTuple):
    """What is worth a generated kernel. It looks at shapes only, so reruns give the same bits."""

    ops: frozenset[str]
    min_nodes: int
    min_elements: int
    """A plan with no region this large compiles nothing: the wait would not be repaid."""


class ExponentCheck(NamedTuple):
    """A kernel cannot raise, so an integer power's exponent is checked ahead of it."""

    exponent: str
    origin: int


Step = Node | Launch | ExponentCheck


def reads_of(step: Step) -> Sequence[str]:
    if isinstance(step, Launch):
        return step.reads
    return [step.exponent] if isinstance(step, ExponentCheck) else step.inputs


class Schedule(NamedTuple):
    graph: Graph
    layouts: dict[str, Layout]
    steps: list[Step]

    @property
    def launches(self) -> list[Launch]:
        return [step for step in self.steps if isinstance(step, Launch)]


def schedule(graph: Graph, policy: Policy) -> Schedule:
    layouts = lay_out(graph)
    constants = {n.outputs[0]: n.attrs["value"] for n in graph.nodes if n.op == "constant"}
    scalars = {name: value for name, value in constants.items() if not value.type.shape}

    def size(node: Node) -> int:
        return math.prod(graph.types[node.outputs[0]].sizes)

    def is_checked(node: Node) -> bool:
        return node.op == "power" and graph.types[node.outputs[0]].dtype.kind == "i"

    def fusable(node: Node) -> bool:
        if node.op not in policy.ops or any(
            graph.types[x].dtype.kind == "c" for x in (*node.inputs, *node.outputs)
        ):
            return False
        return size(node) > 0 and not is_checked(node)

    fused = fuse(graph, layouts, fusable)
    worthy = {s for s in fused if isinstance(s, Region) and len(s.nodes) >= policy.min_nodes}
    if all(size(region.nodes[0]) < policy.min_elements for region in worthy):
        worthy = set()
    worthy |= {
        s for s in fused if isinstance(s, Region) and any(x.op in NOT_IN_NUMPY for x in s.nodes)
    }

    steps: list[Step] = []
    for step in fused:
        if isinstance(step, Region):
            steps += [lower(step, graph, layouts, scalars)] if step in worthy else step.nodes
        elif is_checked(step) and step.op in policy.ops and size(step) > 0:
            alone = Region(0, [step], set(step.inputs), list(step.outputs))
            steps += [
                ExponentCheck(step.inputs[1], step.origin),
                lower(alone, graph, layouts, scalars),
            ]
        elif step.op in POINTWISE and size(step) == 0:
            steps.append(step._replace(op="empty", inputs=()))
        else:
            steps.append(step)
    return Schedule(graph, layouts, steps)
