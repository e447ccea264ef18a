"""Simplification: constant folding, CSE, DCE, LICM and a few algebraic rewrites."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from tapewire.errors import Error
from tapewire.ir.builder import Builder
from tapewire.ir.control import LOOPS, NESTING, Loop, graphs_of
from tapewire.ir.dtypes import is_inexact
from tapewire.ir.elementwise import POINTWISE, ZeroMask
from tapewire.ir.graph import Graph, Node
from tapewire.ir.literal import Constant
from tapewire.ir.ops import VIEWS
from tapewire.ir.trait_table import SOURCES, TRAITS, UPDATES, ops_of
from tapewire.ir.traits import Kind
from tapewire_service.compiler.passes.batching import batch_products
from tapewire_service.compiler.passes.captures import with_distinct_captures
from tapewire_service.compiler.passes.identities import is_identity
from tapewire_service.compiler.passes.padding import is_large_part
from tapewire_service.compiler.passes.windows import narrow_windows
from tapewire_service.reference.interpreter import evaluate
from tapewire_service.transforms.hoist import add_loop
from tapewire_service.transforms.prune import prune

# The ops that cannot fail, and whose result equals their last operand.
_SAME_VALUE = {op for op in ops_of(Kind.ALIAS, Kind.COPY) if not TRAITS[op].fails_on}
_FOLDED = POINTWISE | (SOURCES - {"iota"})
# Adding to only some rows goes over them several times, which a small total does not repay.
_PASSES = 4
_SMALL_TOTAL = 64 * 1024  # bytes


def simplify(graph: Graph) -> Graph:
    """Return an equivalent graph, in which each uniform value is a broadcast scalar constant.

    This runs after differentiation, which must tell equal values apart. Outputs may repeat.
    """
    graph = prune(graph)
    rewriter = _Rewriter(graph)
    renamed = {name: name for name in graph.inputs}
    for node in graph.nodes:
        rewriter.builder.origin = node.origin
        inputs = [renamed[x] for x in node.inputs]
        if len(node.outputs) == 1 and node.op not in NESTING:
            renamed[node.outputs[0]] = rewriter.rewrite(node, inputs)
        else:
            renamed.update(zip(node.outputs, rewriter.nested(node, inputs), strict=True))
    graph = prune(rewriter.builder.finish(renamed[name] for name in graph.outputs))
    return _updates_last(narrow_windows(graph))


def _updates_last(graph: Graph) -> Graph:
    """Sink each partial update to its first use, so that the old value's readers go first.

    The update can then be done in place.
    """
    waiting: dict[str, Node] = {}
    nodes: list[Node] = []

    def release(names: Sequence[str]) -> None:
        nodes.extend(waiting.pop(name) for name in names if name in waiting)

    for node in graph.nodes:
        if waiting:
            release(node.inputs)
        if node.op in UPDATES:
            waiting[node.outputs[0]] = node
        else:
            nodes.append(node)
    release(graph.outputs)
    return Graph(graph.inputs, tuple(nodes), graph.outputs, graph.types)


def _key(op: str, inputs: Sequence[str], attrs: Mapping[str, Any]) -> Hashable:
    """The CSE key of a node. Nodes with equal keys give equal values."""
    return (op, *inputs, *sorted(attrs.items())) if attrs else (op, *inputs)


class _Rewriter:
    """Builds the simplified graph a node at a time.

    A value is *uniform* if it is known to be one scalar in every element.
    """

    def __init__(self, graph: Graph) -> None:
        self.builder = Builder(reserved=graph.types)
        self._types = graph.types
        self._uses = Counter([*graph.outputs, *[x for node in graph.nodes for x in node.inputs]])
        self._rewritten: dict[Hashable, str] = {}  # what `rewrite` gave, by the node's CSE key
        self._seen: dict[Hashable, str] = {}  # the result of each node emitted, by its CSE key
        self._uniform: dict[str, Constant] = {}  # the scalar that fills each uniform value
        self._makers: dict[str, Node] = {}
        for name in graph.inputs:
            self.builder.input(name, graph.types[name])

    def _emit(self, op: str, inputs: Sequence[str], attrs: Mapping[str, Any]) -> str:
        """Add a node and return its result, or return that of an equal node added before."""
        key = _key(op, inputs, attrs)
        if key not in self._seen:
            (self._seen[key],) = self.builder.add(op, inputs, attrs)
            self._makers[self._seen[key]] = self.builder.nodes[-1]
        return self._seen[key]

    def _keep(self, node: Node, inputs: Sequence[str], key: Hashable) -> str:
        """Do as `_emit`, for a node that no rule changes. It keeps its name, and is not checked."""
        if (name := self._seen.get(key)) is None:
            self._seen[key] = name = node.outputs[0]
            self._makers[name] = Node(node.op, tuple(inputs), node.outputs, node.attrs, node.origin)
            self.builder.add_checked(self._makers[name], self._types[name])
        return name

    def _fill(self, value: Constant, shape: tuple[int, ...]) -> str:
        """Add a uniform value of this shape."""
        name = self._emit("constant", [], {"value": value})
        if shape:
            name = self._emit("broadcast", [name], {"shape": shape})
        self._uniform[name] = value
        return name

    def _number(self, name: str) -> float | None:
        """The real number that fills a uniform value, and None for any other value.

        Complex numbers are left alone: even times 1, an infinite one changes.
        """
        value = self._uniform.get(name)
        return None if value is None or value.type.dtype.kind == "c" else value.array().item()

    def _fold(self, node: Node, inputs: Sequence[str]) -> Constant | None:
        """The scalar that a node gives in every element, if that is known now."""
        if node.op == "constant":
            array = node.attrs["value"].array()
            return Constant.of(array.reshape(())) if array.size == 1 else None
        for name in inputs:
            if name not in self._uniform:
                return None
        if node.op in VIEWS:
            return self._uniform[inputs[0]]
        if node.op in _FOLDED:
            try:
                return Constant.of(evaluate(node, [self._uniform[x].array() for x in inputs])[0])
            except Error:
                pass  # it fails again when the Program runs, and is reported with its node
        return None

    def nested(self, node: Node, inputs: list[str]) -> Sequence[str]:
        """Add a node that has several outputs or holds graphs, and return its results.

        Its graphs are simplified, a loop's invariants are hoisted, and a `custom_gradient` is
        dropped.
        """
        if node.op == "custom_gradient":
            return inputs[: len(node.outputs)]
        node = node._replace(inputs=tuple(inputs))
        if node.op in NESTING:
            node = with_distinct_captures(node, self.builder.types)
        attrs = {**node.attrs, **{key: simplify(x) for key, x in graphs_of(node).items()}}
        if node.op in LOOPS:
            return add_loop(self.builder, batch_products(Loop.of(node._replace(attrs=attrs))))
        return self.builder.add(node.op, node.inputs, attrs)

    def _add_in_place(self, total: str, term: str) -> str | None:
        """Rewrite `total + term` as a partial update of `total`, if `term` is an update of zeros.

        That touches only the part that is not zero, as a loop's gradient must. Returns None if the
        rewrite does not apply, or would not pay.
        """
        node = self._makers.get(term)
        if node is None or node.op not in UPDATES or self._number(node.inputs[0]) != 0:
            return None
        _, new, *indices = node.inputs
        part, whole = (x.sizes for x in self.builder.types_of([new, total]))
        if node.op == "scatter" or (
            node.op == "update_slice" and is_large_part(part, whole, node.attrs["steps"])
        ):
            return None
        if node.op == "scatter_add":
            return self._add_rows(total, new, indices)
        window = {**node.attrs, "sizes": self.builder.types[new].shape}
        old = self._emit(node.op.replace("update_", ""), [total, *indices], window)
        new = self._emit("add", [old, new], {})
        return self._emit(node.op, [total, new, *indices], node.attrs)

    def _add_rows(self, total: str, terms: str, indices: Sequence[str]) -> str | None:
        """Add `terms` to the rows of `total` at `indices`, or return None if that would not pay.

        Terms at a repeated index are summed first, since a large total would lose them one by one.
        The rows that they go to are set aside meanwhile, so the sums need no memory of their own.
        """
        whole, part, index = self.builder.types_of([total, terms, indices[0]])
        if math.prod(index.sizes) <= 1 or not is_inexact(whole.dtype):
            return self._emit("scatter_add", [total, terms, *indices], {})
        if whole.nbytes <= max(_SMALL_TOTAL, _PASSES * part.nbytes):
            return None
        old = self._emit("gather", [total, *indices], {})
        zeros = self._fill(Constant.of(np.zeros((), whole.dtype)), part.sizes)
        cleared = self._emit("scatter", [total, zeros, *indices], {})
        summed = self._emit("scatter_add", [cleared, terms, *indices], {})
        new = self._emit("add", [old, self._emit("gather", [summed, *indices], {})], {})
        return self._emit("scatter", [summed, new, *indices], {})

    def _transposed(self, x: str, axes: tuple[int, ...], is_only_use: bool) -> str:
        """Add a transpose of `x`, folded into the transpose or the product that made `x`.

        A product that is wanted only as its transpose is computed that way round.
        """
        maker, rank = self._makers.get(x), len(axes)
        if maker and maker.op == "transpose":
            x, axes = maker.inputs[0], tuple([maker.attrs["axes"][axis] for axis in axes])
        elif (
            maker
            and maker.op == "matmul"
            and is_only_use
            and axes == (*range(rank - 2), rank - 1, rank - 2)
        ):
            factors = [self._transposed(y, axes, False) for y in reversed(maker.inputs)]
            mask = ZeroMask(maker.attrs["chain"]).swapped()
            return self._emit("matmul", factors, {**maker.attrs, "chain": mask})
        return x if axes == tuple(range(rank)) else self._emit("transpose", [x], {"axes": axes})

    def rewrite(self, node: Node, inputs: list[str]) -> str:
        """The value that takes the place of a node's one output."""
        key = _key(node.op, inputs, node.attrs)
        if (name := self._rewritten.get(key)) is None:
            name = self._by_rule(node, inputs) or self._keep(node, inputs, key)
            self._rewritten[key] = name
        return name

    def _by_rule(self, node: Node, inputs: list[str]) -> str | None:
        """The result of the first rewrite rule that applies to a node, or None if none does."""
        op, type_ = node.op, self._types[node.outputs[0]]
        # A `check_nan` of a gradient tests nothing in the forward pass.
        if op in _SAME_VALUE or node.attrs.get("of") == "gradient":
            return inputs[-1]
        if op == "require" and self._number(inputs[0]) == 1:
            return inputs[1]
        if op in ("cast", "reshape", "broadcast") and self.builder.types[inputs[0]] == type_:
            return inputs[0]
        if (value := self._fold(node, inputs)) is not None:
            return self._fill(value, type_.sizes)
        if op == "transpose":
            return self._transposed(inputs[0], node.attrs["axes"], self._uses[node.inputs[0]] == 1)
        if op == "matmul" and node.attrs["chain"] != ZeroMask.NONE:
            # Only the factor whose zeros win can be dropped, as the other may not be finite.
            masking, other = inputs if node.attrs["chain"] == ZeroMask.LEFT else inputs[::-1]
            if is_identity(masking, self._makers, self.builder.types):
                return other
        if op == "chain":
            g, d = map(self._number, inputs)
            if g == 0:
                return inputs[0]
            if g is not None or (d is not None and math.isfinite(d) and d > 0):
                op = "multiply"  # masking by the zeros of `g` could change nothing
        if op in ("add", "subtract") and type_.dtype.kind in "iu":  # -0.0 + 0 is not -0.0
            if self._number(inputs[1]) == 0:
                return inputs[0]
            if op == "add" and self._number(inputs[0]) == 0:
                return inputs[1]
        if op == "add":
            a, b = inputs
            if summed := self._add_in_place(a, b) or self._add_in_place(b, a):
                return summed
        if op == "multiply":
            for factor, other in (inputs, inputs[::-1]):
                if self._number(factor) == 1:
                    return other
        if op == "power" and (exponent := self._number(inputs[1])) in (1, 2, 3, 4):
            product = inputs[0]
            for _ in range(int(exponent or 0) - 1):
                product = self._emit("multiply", [product, inputs[0]], {})
            return product
        return None if op == node.op else self._emit(op, inputs, node.attrs)
