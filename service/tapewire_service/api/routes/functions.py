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
from tapewire.ir.definition import to_dict
from tapewire.ir.dtypes import is_inexact
from tapewire_service.api import bodies, models, routing
from tapewire_service.api.operands import Operands, require_session
from tapewire_service.api.routing import Caller, Member, Timeout
from tapewire_service.kernels.table import console
from tapewire_service.runtime import calls
from tapewire_service.runtime.functions import Function
from tapewire_service.runtime.tenant import Tenant

router = routing.router("functions", "/v1/functions")


async def _find(tenant: Tenant, key: str) -> Function:
    return tenant.functions.cached(key) or await asyncio.to_thread(tenant.functions.get, key)


def _position(names: tuple[str, ...], name: str, kind: str) -> int:
    if name not in names:
        raise InvalidValue(f"the def has no {kind} {quote(name)}; it has {quote(list(names), 400)}")
    return names.index(name)


@router.post("", response_model=models.FunctionInfo)
async def register_function(
    definition: Annotated[SkipValidation[models.Def], Body()], request: Request, tenant: Member
) -> object:
    """Verify a def and register it durably, under the hash of its content."""
    text, quota = await request.body(), tenant.token.limits.disk
    return await asyncio.to_thread(tenant.functions.store, text, quota)


@router.get("", response_model=models.FunctionList)
def list_functions(tenant: Caller) -> object:
    return {"functions": tenant.functions.summaries()}


@router.get("/{id}", response_model=models.Def)
def get_function(id: str, tenant: Caller) -> Response:
    """The canonical JSON, whose SHA-256 is the id."""
    return Response(tenant.functions.get(id).definition.to_json(), media_type="application/json")


@router.delete("/{id}", status_code=204)
def delete_function(id: str, tenant: Member) -> None:
    tenant.functions.delete(id)


@router.get("/{id}/gradient", response_model=models.GradientDefs)
async def get_gradient_defs(
    id: str,
    tenant: Caller,
    wrt: Annotated[list[str] | None, Query(description="By default, every float input.")] = None,
) -> Response:
    """The forward def returns the outputs, then the intermediates that the backward def reads."""
    function = await _find(tenant, id)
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


def _takes(tenant: Tenant, function: Function, given: dict[str, Any]) -> list[calls.Take]:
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
    return [calls.Take(tenant.feeds.get(k), v, k not in picked) for k, v in places.items()]


@router.post("/{id}/call", response_model=models.CallReply)
async def call_function(
    id: str, tenant: Caller, timeout: Timeout, body: models.CallRequest | None = None
) -> Response:
    """Run a function. It happens whole, or changes no variable and enqueues nothing."""
    body = body or models.CallRequest()
    require_session(body.session, keep=body.keep, tapes=body.tapes)
    function = await _find(tenant, id)
    graph, is_fed = (
        function.graph,
        any(isinstance(x, dict) and "feed" in x for x in body.inputs.values()),
    )
    if function.updated or body.enqueue or is_fed:
        tenant.require("full", "a call that uses a feed or changes a variable")
    for name in body.inputs.keys() - graph.inputs:
        _position(graph.inputs, name, "input")
    for name in (name for name in graph.inputs if name not in body.inputs):
        raise InvalidValue(f"the input {quote(name)}, of {graph.types[name]}, is missing")
    takes = _takes(tenant, function, body.inputs)
    puts = [
        calls.Put(
            tenant.feeds.get(x.feed), [_position(graph.outputs, y, "output") for y in x.outputs]
        )
        for x in body.enqueue
    ]
    fed = {position for take in takes for position in take.inputs}

    with tenant.using(body.session) as session:
        operands = Operands(tenant, session)
        device = operands.device(body.device, body.inputs.values())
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
        reply |= {"printed": "".join(printed)} if printed else {}
        return await routing.to_the_end(bodies.reply(reply))
