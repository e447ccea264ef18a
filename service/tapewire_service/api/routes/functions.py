"""Registering, reading and calling functions."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Callable
from typing import Annotated, Any

from fastapi import Body, Query, Request, Response
from fastapi.responses import JSONResponse
from pydantic import SkipValidation

from tapewire.errors import InvalidValue, quote
from tapewire.ir.definition import describe, to_dict
from tapewire.ir.dtypes import is_inexact
from tapewire_service.api import bodies, models, routing
from tapewire_service.api.operands import Operands, require_session
from tapewire_service.api.routing import Server, Timeout
from tapewire_service.kernels.table import console
from tapewire_service.runtime import calls
from tapewire_service.runtime.functions import Function
from tapewire_service.runtime.state import Runtime

router = routing.router("functions", "/v1/functions")


def _info(function: Function) -> dict[str, Any]:
    graph, definition = function.graph, function.definition
    inputs, outputs = describe(graph, graph.inputs), describe(graph, graph.outputs)
    return {"id": definition.id, "name": definition._name, "inputs": inputs, "outputs": outputs}


def _position(names: tuple[str, ...], name: str, kind: str) -> int:
    if name not in names:
        raise InvalidValue(f"the def has no {kind} {quote(name)}; it has {quote(list(names), 400)}")
    return names.index(name)


@router.post("", response_model=models.FunctionInfo)
async def register_function(
    definition: Annotated[SkipValidation[models.Def], Body()], request: Request, runtime: Server
) -> object:
    """Verify a def and register it under the hash of its content."""
    return _info(await asyncio.to_thread(runtime.functions.register, await request.body(), True))


@router.get("", response_model=models.FunctionList)
async def list_functions(runtime: Server) -> object:
    return {"functions": [*map(_info, runtime.functions.all())]}


@router.get("/{id}", response_model=models.Def)
def get_function(id: str, runtime: Server) -> Response:
    """The canonical JSON, whose SHA-256 is the id."""
    return Response(runtime.functions.get(id).definition.to_json(), media_type="application/json")


@router.delete("/{id}", status_code=204)
async def delete_function(id: str, runtime: Server) -> None:
    runtime.functions.delete(id)


@router.get("/{id}/gradient", response_model=models.GradientDefs)
async def get_gradient_defs(
    id: str,
    runtime: Server,
    wrt: Annotated[list[str] | None, Query(description="By default, every float input.")] = None,
) -> Response:
    """The forward def returns the outputs, then the intermediates that the backward def reads."""
    function = runtime.functions.get(id)
    graph = function.graph
    floats = tuple(name for name in graph.inputs if is_inexact(graph.types[name].dtype))
    chosen = {floats[_position(floats, name, "float input")] for name in wrt or floats}
    mask = sum(1 << i for i, name in enumerate(graph.inputs) if name in chosen)

    def derive() -> dict[str, Any]:
        derivative = function.derivative(mask)
        backward = derivative.backward(sum(1 << j for j in derivative.split.seeded), mask)
        return {
            "forward": to_dict(derivative.forward.definition),
            "backward": to_dict(backward.definition),
        }

    return JSONResponse(await asyncio.to_thread(derive))


def _takes(runtime: Runtime, function: Function, given: dict[str, Any]) -> list[calls.Take]:
    """Each feed that the inputs name gives one item."""
    places: dict[str, dict[int, int]] = {}
    picked = set()
    for position, name in enumerate(function.graph.inputs):
        match given[name]:
            case {"feed": str(feed), **rest} if not rest:
                inputs = places.setdefault(feed, {})
                inputs[position] = len(inputs)
            case {"feed": str(feed), "index": int(index), **rest} if index >= 0 and not rest:
                places.setdefault(feed, {})[position] = index
                picked.add(feed)
            case {"feed": _}:
                raise InvalidValue(f'input {quote(name)} should be {{"feed": name, "index": int}}')
    return [calls.Take(runtime.feeds.get(k), v, k not in picked) for k, v in places.items()]


@router.post("/{id}/call", response_model=models.CallReply)
async def call_function(
    id: str, runtime: Server, timeout: Timeout, body: models.CallRequest | None = None
) -> Response:
    """Run a function. It happens whole, or changes no variable and enqueues nothing."""
    body = body or models.CallRequest()
    require_session(body.session, keep=body.keep, tapes=body.tapes)
    function, device = runtime.functions.get(id), runtime.device(body.device)
    graph = function.graph
    for name in body.inputs.keys() - graph.inputs:
        _position(graph.inputs, name, "input")
    for name in (name for name in graph.inputs if name not in body.inputs):
        raise InvalidValue(f"the input {quote(name)}, of {graph.types[name]}, is missing")
    takes = _takes(runtime, function, body.inputs)
    puts = [
        calls.Put(
            runtime.feeds.get(x.feed), [_position(graph.outputs, y, "output") for y in x.outputs]
        )
        for x in body.enqueue
    ]
    fed = {position for take in takes for position in take.inputs}

    with runtime.using(body.session) as session:
        operands = Operands(runtime, session)
        tapes = [operands.tape(key) for key in dict.fromkeys(body.tapes)]
        inputs: list[Callable[[], calls.Operand] | None] = [
            None
            if i in fed
            else operands.given(body.inputs[x], f"input {quote(x)}", graph.types[x].dtype, device)
            for i, x in enumerate(graph.inputs)
        ]

        printed: deque[str] = deque(maxlen=10_000)

        def work() -> object:
            vars(console)["write"] = printed.append
            given = [make() if make else None for make in inputs]
            return calls.run(
                calls.Call(function, given, device, tapes, takes, puts, timeout), session
            )

        results = [operands.result(x, body.keep) for x in await session.lane.run(work)]
        reply: dict[str, Any] = {"outputs": dict(zip(graph.outputs, results, strict=True))}
        return await bodies.reply(reply | {"printed": "".join(printed)} if printed else reply)
