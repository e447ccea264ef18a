"""A region as a kernel that knows no sizes, and the numbers that fit it to these shapes.

Sizes, strides and constants are arguments, so one compiled kernel serves every batch size and no
number from a client is written into source.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from tapewire.ir.dtypes import DType
from tapewire.ir.graph import Graph
from tapewire.ir.literal import Constant
from tapewire_service.compiler.fusion import Region
from tapewire_service.compiler.layout import Layout


class Load(NamedTuple):
    dtype: DType
    inner: Literal["dense", "fixed", "strided"]  # how it moves along the innermost axis


class Instruction(NamedTuple):
    op: str
    dtype: DType
    operands: tuple[int, ...]


class Kernel(NamedTuple):
    """Values are numbered: the loads, the scalars, then the instructions. Outputs are dense.

    Its arguments are an int64 array of parameters, an array for each load, and one for each store.
    The parameters are the `rank` sizes; each load's offset and `rank` strides; the scalars' bits.
    """

    rank: int
    loads: tuple[Load, ...]
    scalars: tuple[DType, ...]
    body: tuple[Instruction, ...]
    stores: tuple[int, ...]

    def dtypes(self) -> list[DType]:
        return [*(x.dtype for x in self.loads), *self.scalars, *(x.dtype for x in self.body)]

    def offset_at(self, load: int) -> int:
        """Where a load's offset is in the parameters. Its strides follow."""
        return self.rank + load * (self.rank + 1)

    def scalar_at(self, scalar: int) -> int:
        return self.offset_at(len(self.loads)) + scalar


class Launch(NamedTuple):
    kernel: Kernel
    parameters: tuple[int, ...]
    reads: tuple[str, ...]  # the base of each load
    stores: tuple[str, ...]
    origin: int

    @property
    def size(self) -> int:
        return math.prod(self.parameters[: self.kernel.rank])


def _collapse(shape: tuple[int, ...], layouts: Sequence[Layout]) -> list[tuple[int, list[int]]]:
    """(size, each operand's stride) for as few axes as will do."""
    axes: list[tuple[int, list[int]]] = []
    for axis, size in enumerate(shape):
        strides = [layout.strides[axis] for layout in layouts]
        if size == 1:
            continue
        if axes and axes[-1][1] == [stride * size for stride in strides]:
            size *= axes.pop()[0]
        axes.append((size, strides))
    return axes or [(1, [0] * len(layouts))]


def lower(
    region: Region, graph: Graph, layouts: Mapping[str, Layout], scalars: Mapping[str, Constant]
) -> Launch:
    """`scalars` has the constants with one element, by name."""
    outside = dict.fromkeys(x for node in region.nodes for x in node.inputs if x in region.reads)
    fixed = [name for name in outside if layouts[name].base in scalars]
    loaded = [name for name in outside if layouts[name].base not in scalars]
    order = [*loaded, *fixed, *(node.outputs[0] for node in region.nodes)]
    number = {name: i for i, name in enumerate(order)}

    axes = _collapse(graph.types[order[-1]].sizes, [layouts[name] for name in loaded])
    parameters = [size for size, _ in axes]
    loads = []
    for i, name in enumerate(loaded):
        parameters += [layouts[name].offset, *(strides[i] for _, strides in axes)]
        step, dtype = parameters[-1], graph.types[name].dtype
        loads.append(Load(dtype, "dense" if step == 1 else "fixed" if step == 0 else "strided"))
    for name in fixed:
        parameters.append(int.from_bytes(scalars[layouts[name].base].data, "little", signed=True))

    body = tuple(
        Instruction(n.op, graph.types[n.outputs[0]].dtype, tuple(number[x] for x in n.inputs))
        for n in region.nodes
    )
    kernel = Kernel(
        rank=len(axes),
        loads=tuple(loads),
        scalars=tuple(graph.types[name].dtype for name in fixed),
        body=body,
        stores=tuple(number[name] for name in region.stores),
    )
    reads = tuple(layouts[name].base for name in loaded)
    return Launch(kernel, tuple(parameters), reads, tuple(region.stores), region.nodes[-1].origin)
