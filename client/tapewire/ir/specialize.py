"""Binding a graph's named dims."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from tapewire.errors import Error
from tapewire.ir import dims, ops
from tapewire.ir.builder import Builder
from tapewire.ir.control import TRIPS, is_trips
from tapewire.ir.graph import Graph
from tapewire.ir.literal import Constant
from tapewire.ir.parallel import PLACE
from tapewire.ir.types import check_shape


def specialize(graph: Graph, sizes: Mapping[str, int]) -> Graph:
    """The graph with its named dims bound, and every type rule checked again.

    `sizes` may also give the value of an op of `PLACE`, under the key `<op>`.
    """
    if not sizes:
        return graph
    builder = _with_inputs(graph, sizes)
    for node in graph.nodes:
        if node.op in PLACE and (key := f"<{node.op}>") in sizes:
            node = node._replace(op="dim", attrs={"value": sizes[key]})
        try:
            kinds = ops.OPS[node.op].attrs
            attrs = {key: _bound(kinds[key], value, sizes) for key, value in node.attrs.items()}
            builder.copy(node._replace(attrs=attrs))
        except Error as error:
            error._node = node.origin if error._node is None else error._node
            raise
    return builder.finish(graph.outputs)


def _with_inputs(graph: Graph, sizes: Mapping[str, int]) -> Builder:
    builder = Builder()
    for name in graph.inputs:
        builder.input(name, graph.types[name].bound(sizes))
    return builder


def _bound(kind: ops.AttrKind, value: Any, sizes: Mapping[str, int]) -> Any:
    if kind == "dims":
        return tuple(dims.evaluate(dim, sizes) for dim in value)
    if kind == "graph":
        return _nested(value, {k: size for k, size in sizes.items() if not k.startswith(TRIPS)})
    if kind != "dim" or value is None or (is_trips(value) and dims.name_of(value) not in sizes):
        return value
    return dims.evaluate(value, sizes)


def _nested(graph: Graph, sizes: Mapping[str, int]) -> Graph:
    """A branch or a body may never run, so sizes that break it fail only if it does."""
    try:
        return specialize(graph, sizes)
    except Error as error:
        builder, outputs = _with_inputs(graph, sizes), list[str]()
        builder.origin = error._node
        never = builder.add("constant", [], {"value": Constant.of(np.array(False))})
        failure = {"error": type(error).__name__, "message": str(error)}
        for dtype, shape in (x.bound(sizes) for x in graph.types_of(graph.outputs)):
            zero = builder.add("constant", [], {"value": Constant.of(np.zeros((), dtype))})
            full = builder.add("broadcast", zero, {"shape": check_shape(shape)})
            outputs += builder.add("require", [*never, *full], failure)
        return builder.finish(outputs)
