"""Folding constants, merging equal nodes and pruning dead ones."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from tapewire.errors import Error
from tapewire.ir.builder import Builder
from tapewire.ir.elementwise import ELEMENTWISE
from tapewire.ir.graph import Graph, Node, live_nodes
from tapewire.ir.literal import Constant
from tapewire_service.kernels.interpreter import evaluate

POINTWISE = frozenset({*ELEMENTWISE, "where", "cast"})
_REARRANGING = frozenset({"broadcast", "reshape", "transpose", "slice"})


def simplify(graph: Graph) -> Graph:
    """An equal graph, in which a value that is the same everywhere is a broadcast constant.

    This runs after differentiation, which must tell equal values apart. Outputs may repeat.
    """
    rewriter = _Rewriter(graph)
    renamed = {name: name for name in graph.inputs}
    for node in live_nodes(graph.nodes, graph.outputs):
        rewriter.builder.origin = node.origin
        renamed[node.outputs[0]] = rewriter.rewrite(node, [renamed[x] for x in node.inputs])
    return rewriter.builder.extract(graph.inputs, [renamed[name] for name in graph.outputs])


class _Rewriter:
    def __init__(self, graph: Graph) -> None:
        self.builder = Builder()
        self._types = graph.types
        self._seen: dict[Hashable, str] = {}
        self._uniform: dict[str, Constant] = {}
        for name in graph.inputs:
            self.builder.input(name, graph.types[name])

    def _emit(self, op: str, inputs: Sequence[str], attrs: Mapping[str, Any]) -> str:
        key = (op, *inputs, *sorted(attrs.items()))
        if key not in self._seen:
            (self._seen[key],) = self.builder.add(op, inputs, attrs)
        return self._seen[key]

    def _fill(self, value: Constant, shape: tuple[int, ...]) -> str:
        name = self._emit("constant", [], {"value": value})
        if shape:
            name = self._emit("broadcast", [name], {"shape": shape})
        self._uniform[name] = value
        return name

    def _number(self, name: str) -> float | None:
        return self._uniform[name].array().item() if name in self._uniform else None

    def _fold(self, node: Node, inputs: Sequence[str]) -> Constant | None:
        """The one value that the node gives everywhere, if it has one."""
        if node.op == "constant":
            array = node.attrs["value"].array()
            return Constant.of(array.reshape(())) if array.size == 1 else None
        if not all(name in self._uniform for name in inputs):
            return None
        if node.op in _REARRANGING:
            return self._uniform[inputs[0]]
        if node.op in POINTWISE or node.op == "dim":
            try:
                return Constant.of(evaluate(node, [self._uniform[x].array() for x in inputs]))
            except Error:
                pass  # it fails again when the plan runs, and is reported with its node
        return None

    def rewrite(self, node: Node, inputs: list[str]) -> str:
        op, type_ = node.op, self._types[node.outputs[0]]
        if op in ("identity", "stop_gradient", "reassign"):
            return inputs[-1]
        if op in ("cast", "reshape", "broadcast") and self.builder.types[inputs[0]] == type_:
            return inputs[0]
        if (value := self._fold(node, inputs)) is not None:
            return self._fill(value, type_.sizes)
        if op == "chain":
            g, d = map(self._number, inputs)
            if g == 0:
                return inputs[0]
            if g is not None or (d is not None and math.isfinite(d) and d > 0):
                op = "multiply"  # the guard could change nothing
        if op == "multiply":
            for factor, other in (inputs, inputs[::-1]):
                if self._number(factor) == 1:
                    return other
        if op == "power" and (exponent := self._number(inputs[1])) in (1, 2, 3, 4):
            product = inputs[0]
            for _ in range(int(exponent or 0) - 1):
                product = self._emit("multiply", [product, inputs[0]], {})
            return product
        return self._emit(op, inputs, node.attrs)
