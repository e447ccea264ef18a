"""Where each value's elements lie, so that a kernel reads through views without copying them."""

from __future__ import annotations

import math
from typing import NamedTuple

from tapewire.ir.control import is_stack
from tapewire.ir.graph import Graph, Node


class Layout(NamedTuple):
    """A window on `base`, which is always C-contiguous. Units are elements."""

    base: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def is_dense(self) -> bool:
        wanted = _dense_strides(self.shape)
        return all(
            n == 1 or s == t for n, s, t in zip(self.shape, self.strides, wanted, strict=True)
        )


def _dense_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def _view(node: Node, x: Layout, shape: tuple[int, ...]) -> Layout | None:
    offset = x.offset
    if node.op == "broadcast":
        kept = (0 if n == 1 else s for n, s in zip(x.shape, x.strides, strict=True))
        strides = (*[0] * (len(shape) - len(x.shape)), *kept)
    elif node.op == "transpose":
        strides = tuple(x.strides[axis] for axis in node.attrs["axes"])
    elif node.op == "windows":
        strides = (*x.strides, x.strides[node.attrs["axis"]])
    elif node.op == "slice":
        offset += sum(i * s for i, s in zip(node.attrs["starts"], x.strides, strict=True))
        strides = tuple(k * s for k, s in zip(node.attrs["steps"], x.strides, strict=True))
    elif node.op == "reshape" and x.is_dense():
        strides = _dense_strides(shape)
    elif node.op == "reshape" and [n for n in shape if n != 1] == [n for n in x.shape if n != 1]:
        old = (s for n, s in zip(x.shape, x.strides, strict=True) if n != 1)
        strides = tuple(0 if n == 1 else next(old) for n in shape)
    else:
        return None
    return Layout(x.base, offset, shape, strides)


def lay_out(graph: Graph) -> dict[str, Layout]:
    """Each value's layout. A value that is its own base is stored; any other is a view."""

    def stored(name: str) -> Layout:
        shape = (
            () if is_stack(graph.types[name]) else graph.types[name].sizes
        )  # only scans read those
        return Layout(name, 0, shape, _dense_strides(shape))

    layouts = {name: stored(name) for name in graph.inputs}
    for node in graph.nodes:
        for name in node.outputs:
            own = stored(name)
            view = _view(node, layouts[node.inputs[0]], own.shape) if node.inputs else None
            layouts[name] = view or own
    return layouts
