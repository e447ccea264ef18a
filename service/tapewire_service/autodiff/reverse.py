"""The reverse sweep, and expanding `gradient` nodes with it."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence

from tapewire.ir.builder import Builder
from tapewire.ir.connectivity import carriers, propagate
from tapewire.ir.graph import Graph, Node
from tapewire_service.autodiff.elementwise import ELEMENTWISE_RULES
from tapewire_service.autodiff.expr import Expr
from tapewire_service.autodiff.structural import JOINT_RULES, STRUCTURAL_RULES

RULES = {**ELEMENTWISE_RULES, **STRUCTURAL_RULES}


def _pull(node: Node, g: Expr, positions: Sequence[int]) -> list[tuple[int, Expr]]:
    values = [Expr(g.builder, name) for name in (*node.outputs, *node.inputs)]
    if node.op in JOINT_RULES:
        every = JOINT_RULES[node.op](g, *values, **node.attrs)
        return [(i, every[i]) for i in positions]
    rules = [(i, RULES[node.op][i]) for i in positions]
    return [(i, rule(g, *values, **node.attrs)) for i, rule in rules if rule is not None]


def sweep(
    builder: Builder,
    nodes: Sequence[Node],
    seeds: Iterable[tuple[str, str]],
    sources: Sequence[str],
    stops: Collection[str] = (),
) -> list[str]:
    """Add the nodes that carry (value, cotangent) `seeds` back through `nodes` to `sources`.

    Returns each source's cotangent, zeros if none arrives. Nothing passes back through the node
    that made a value in `stops`.
    """
    nodes = [node for node in nodes if not any(name in stops for name in node.outputs)]
    active = propagate(nodes, builder.types, dict.fromkeys(sources, 1))
    cotangents: dict[str, Expr] = {}

    def receive(name: str, g: Expr) -> None:
        cotangents[name] = cotangents[name] + g if name in cotangents else g

    for name, cotangent in seeds:
        receive(name, Expr(builder, cotangent))
    for node in reversed(nodes):
        (result,) = node.outputs
        positions = [i for i in carriers(node, builder.types) if node.inputs[i] in active]
        if positions and result in cotangents:
            builder.origin = node.origin
            for i, g in _pull(node, cotangents[result], positions):
                receive(node.inputs[i], g)
    return [(cotangents.get(name) or Expr(builder, name).full(0)).name for name in sources]


def expand(graph: Graph) -> Graph:
    """Replace each `gradient` node by ordinary ones. Values keep their names."""
    if not any(node.op == "gradient" for node in graph.nodes):
        return graph
    builder = Builder(reserved=graph.types)
    for name in graph.inputs:
        builder.input(name, graph.types[name])
    made_at: dict[str, int] = {}
    for node in graph.nodes:
        if node.op != "gradient":
            builder.copy(node)
        else:
            builder.origin = node.origin
            n, m = node.attrs["targets"], node.attrs["sources"]
            seeds = zip(node.inputs[:n], node.inputs[n : 2 * n], strict=True)
            sources, stops = node.inputs[2 * n : 2 * n + m], set(node.inputs[2 * n + m :])
            since = min(made_at.get(name, 0) for name in sources)
            found = sweep(builder, builder.nodes[since:], seeds, sources, stops)
            for name, cotangent in zip(node.outputs, found, strict=True):
                builder.add("identity", [cotangent], {}, [name])
        made_at.update(dict.fromkeys(node.outputs, len(builder.nodes)))
    return builder.finish(graph.outputs)
