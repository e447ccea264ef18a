"""The plain interpreter: one NumPy call a node. It is the oracle for every compiler pass."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tapewire.ir.dtypes import HostArray
from tapewire.ir.graph import Graph, Node
from tapewire_service.kernels.table import KERNELS


def evaluate(node: Node, operands: Sequence[HostArray]) -> HostArray:
    with np.errstate(all="ignore"):
        return np.asarray(KERNELS[node.op](np, *operands, **node.attrs))


def interpret(graph: Graph, inputs: Sequence[HostArray]) -> list[HostArray]:
    """Run a graph that has no named dims and no `gradient` nodes."""
    values = dict(zip(graph.inputs, inputs, strict=True))
    for node in graph.nodes:
        (name,) = node.outputs
        values[name] = evaluate(node, [values[operand] for operand in node.inputs])
    return [values[name] for name in graph.outputs]
