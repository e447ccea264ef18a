"""Where a gradient can flow: along values of inexact dtype, and not through `stop_gradient`.

Client and server both decide from this alone, so a client never asks whether a gradient is None.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from tapewire.ir.dtypes import is_inexact
from tapewire.ir.graph import Graph, Node
from tapewire.ir.types import TensorType


def carriers(node: Node, types: Mapping[str, TensorType]) -> list[int]:
    """The positions of the inputs to which a gradient passes from the node's outputs."""
    if node.op == "stop_gradient" or not any(is_inexact(types[x].dtype) for x in node.outputs):
        return []
    count = len(node.inputs)
    if node.op == "reassign":  # the value is the new one, but the gradient is the variable's
        count = 1
    elif node.op == "gradient":  # its value depends on the targets and the cotangents
        count = 2 * node.attrs["targets"]
    return [i for i in range(count) if is_inexact(types[node.inputs[i]].dtype)]


def propagate(
    nodes: Iterable[Node], types: Mapping[str, TensorType], marks: dict[str, int]
) -> dict[str, int]:
    """Give each value the union of the bits of the marked values that it is connected to."""
    for node in nodes:
        bits = 0
        for i in carriers(node, types):
            bits |= marks.get(node.inputs[i], 0)
        if bits:
            for name in node.outputs:
                if is_inexact(types[name].dtype):
                    marks[name] = marks.get(name, 0) | bits
    return marks


def dependencies(graph: Graph) -> tuple[int, ...]:
    """For each output, the inputs that it is connected to: bit i stands for input i."""
    seeds = {x: 1 << i for i, x in enumerate(graph.inputs) if is_inexact(graph.types[x].dtype)}
    marks = propagate(graph.nodes, graph.types, seeds)
    return tuple(marks.get(name, 0) for name in graph.outputs)


def members(bits: int) -> list[int]:
    """The positions of the set bits, in order."""
    return [i for i, digit in enumerate(reversed(f"{bits:b}")) if digit == "1"]
