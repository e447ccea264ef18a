"""Named variables."""

from __future__ import annotations

import asyncio
from typing import Literal

from fastapi import Request, Response

from tapewire.ir.graph import check_name
from tapewire_service.api import bodies, models, routing
from tapewire_service.api.routing import Server

router = routing.router("variables", "/v1/variables")


@router.get("", response_model=models.VariableList)
async def list_variables(runtime: Server) -> object:
    return {"variables": [{"name": k, **x.describe()} for k, x in runtime.variables.all().items()]}


@router.put("/{name:path}", response_model=models.VariableInfo, openapi_extra=models.TENSOR_BODY)
async def put_variable(
    name: str,
    request: Request,
    runtime: Server,
    if_exists: Literal["assign", "error", "open", "replace"] = "assign",
    trainable: bool = True,
    device: str | None = None,
) -> object:
    """Create a variable, or assign to it. Only `replace` can change its dtype or shape."""
    variables = runtime.variables
    old = variables.all().get(check_name(name, "a variable's name"))
    dtype = old.type.dtype if old else None
    buffer = await bodies.receive(request, runtime.device(device), runtime.meter, dtype)
    mode = "open" if if_exists == "assign" else if_exists

    def store() -> dict[str, object]:  # it may wait for a call that holds the variable
        variable = variables.create(buffer, name, trainable, mode)
        if if_exists == "assign":
            variable.assign(buffer.on(variable.device, runtime.meter))
        return {"name": name, **variable.describe()}

    return await asyncio.to_thread(store)


@router.get("/{name:path}", responses=models.TENSOR_REPLY)
async def get_variable(name: str, request: Request, runtime: Server) -> Response:
    """JSON, or `.npy` with `Accept: application/x-npy`."""
    value = await asyncio.to_thread(runtime.variables.get(name).read)
    return await bodies.send(request, value.buffer)


@router.delete("/{name:path}", status_code=204)
def delete_variable(name: str, runtime: Server) -> None:
    runtime.variables.delete(runtime.variables.get(name))
