"""A function def, and its JSON form."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from typing import Any

from tapewire.errors import Error, InvalidValue, quote
from tapewire.ir import dims, dtypes, literal, ops, types
from tapewire.ir.builder import Builder
from tapewire.ir.graph import Graph, Node, check_name

FORMAT = 1


class Definition:
    """A pure function as data. `to_json()` is its text, and `id` the SHA-256 of that."""

    def __init__(self, name: str, graph: Graph, updates: Mapping[str, str] | None = None) -> None:
        self._name = name
        self._graph = graph
        self._updates = dict(sorted((updates or {}).items()))  # input -> the value to store in it

    @cached_property
    def id(self) -> str:
        return hashlib.sha256(self.to_json().encode()).hexdigest()

    def to_json(self) -> str:
        """The canonical JSON: sorted keys, no spaces, defaults left out, floats as bytes."""
        return json.dumps(to_dict(self), sort_keys=True, separators=(",", ":"))


def describe(graph: Graph, names: tuple[str, ...]) -> list[dict[str, Any]]:
    return [{"name": name, **graph.types[name].to_json()} for name in names]


def to_dict(definition: Definition) -> dict[str, Any]:
    graph = definition._graph
    data = {
        "format": FORMAT,
        "name": definition._name,
        "inputs": describe(graph, graph.inputs),
        "nodes": [_write_node(node) for node in graph.nodes],
        "outputs": list(graph.outputs),
    }
    return {**data, "updates": definition._updates} if definition._updates else data


def _write_node(node: Node) -> dict[str, Any]:
    data = {"op": node.op, "inputs": list(node.inputs), "outputs": list(node.outputs)}
    attrs = {key: _WRITE[kind](node.attrs[key]) for key, kind in ops.OPS[node.op].attrs.items()}
    return {**data, "attrs": attrs} if attrs else data


def _list(data: Any, what: str = "this") -> list[Any]:
    if not isinstance(data, list):
        raise InvalidValue(f"{what} must be a list, not {quote(data)}")
    return data


def _int(data: Any) -> int:
    if type(data) is not int or abs(data) > dims.MAX_SIZE:
        raise InvalidValue(f"expected an int, not {quote(data)}")
    return data


_READ: dict[ops.AttrKind, Callable[[Any], Any]] = {
    "int": _int,
    "ints": lambda data: tuple(map(_int, _list(data))),
    "dim": dims.from_json,
    "dims": lambda data: tuple(map(dims.from_json, _list(data))),
    "dtype": dtypes.parse,
    "tensor": lambda data: literal.Constant.of(literal.decode(data)),
}
_WRITE: dict[ops.AttrKind, Callable[[Any], Any]] = {
    "int": int,
    "ints": list,
    "dim": dims.to_json,
    "dims": lambda shape: [*map(dims.to_json, shape)],
    "dtype": dtypes.NAME.__getitem__,
    "tensor": literal.Constant.to_json,
}


def _fields(data: Any, required: str, optional: str = "") -> dict[str, Any]:
    if not isinstance(data, dict):
        raise InvalidValue(f"expected an object, not {quote(data)}")
    known = f"{required} {optional}".split()
    for key in data:
        if key not in known:
            raise InvalidValue(f"unknown field {quote(key)}; the fields here are {known}")
    for key in required.split():
        if key not in data:
            raise InvalidValue(f'the field "{key}" is missing')
    return data


def _names(data: Any, what: str) -> list[str]:
    return [check_name(name, "a value's name") for name in _list(data, what)]


@contextmanager
def _within(place: str) -> Iterator[None]:
    try:
        yield
    except Error as error:
        raise type(error)(f"{place}: {error}") from None


def _check_bound(shape: dims.Shape, bound: set[str]) -> None:
    if free := dims.names(shape) - bound:
        raise InvalidValue(f"no input's shape binds the dim {min(free)!r}")


def _read_node(builder: Builder, data: Any, bound: set[str]) -> None:
    fields = _fields(data, "op outputs", "inputs attrs")
    kinds = ops.lookup(fields["op"]).attrs
    with _within(fields["op"]):
        with _within("attrs"):
            given = _fields(fields.get("attrs", {}), " ".join(kinds))
        attrs = {}
        for key, kind in kinds.items():
            with _within(f"attr {key!r}"):
                attrs[key] = _READ[kind](given[key])
                if kind in ("dim", "dims"):
                    _check_bound((attrs[key],) if kind == "dim" else attrs[key], bound)
        inputs = _names(fields.get("inputs", []), '"inputs"')
        builder.add(fields["op"], inputs, attrs, _names(fields["outputs"], '"outputs"'))


def _read_graph(fields: dict[str, Any]) -> Graph:
    builder = Builder()
    for index, item in enumerate(_list(fields["inputs"], '"inputs"')):
        with _within(f"input {index}"):
            spec = _fields(item, "name dtype shape")
            name = check_name(spec["name"], "its name")
            builder.input(name, types.parse(spec["dtype"], spec["shape"]))
    every_dim = tuple(dim for type_ in builder.types.values() for dim in type_.shape)
    bound = {name for dim in every_dim if (name := dims.name_of(dim) or "")}
    _check_bound(every_dim, bound)
    for index, item in enumerate(_list(fields["nodes"], '"nodes"')):
        with _within(f"node {index}"):
            _read_node(builder, item, bound)
    outputs = _names(fields["outputs"], '"outputs"')
    with _within("outputs"):
        if len(set(outputs)) != len(outputs):
            raise InvalidValue("a name is repeated; add an identity node")
        return builder.finish(outputs)


def _read_updates(data: Any, graph: Graph) -> dict[str, str]:
    if not isinstance(data, dict):
        raise InvalidValue(f"expected an object, not {quote(data)}")
    inputs = set(graph.inputs)
    for target, value in data.items():
        if target not in inputs:
            raise InvalidValue(f"{quote(target)} is not an input")
        if graph.types.get(check_name(value, "a value's name")) != graph.types[target]:
            raise InvalidValue(f"{quote(value)} is not a value of type {graph.types[target]}")
    return data


def from_dict(data: Any) -> Definition:
    """Verify a def that anyone may have written."""
    with _within("invalid def"):
        if isinstance(data, dict) and _int(data.get("format", FORMAT)) != FORMAT:
            raise InvalidValue(f"this version reads format {FORMAT}, not {data['format']}")
        fields = _fields(data, "format name inputs nodes outputs", "updates")
        graph = _read_graph(fields)
        with _within("updates"):
            updates = _read_updates(fields.get("updates", {}), graph)
        return Definition(check_name(fields["name"], "its name"), graph, updates)


def from_json(text: str | bytes) -> Definition:
    try:
        data = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InvalidValue(f"invalid def: it is not JSON: {error}") from None
    return from_dict(data)
