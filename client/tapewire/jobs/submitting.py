"""`tw.submit`: tracing a step once, and handing it to the server with all that it uses."""

from __future__ import annotations

import operator
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from tapewire import checkpoints, tree
from tapewire.errors import InvalidType, InvalidValue, TraceError, quote
from tapewire.functions.function import Function
from tapewire.functions.specialization import Specialization
from tapewire.ir.definition import Definition
from tapewire.ir.dtypes import HostArray
from tapewire.ir.graph import Graph, Node, check_name
from tapewire.ir.literal import Constant
from tapewire.jobs.job import Job
from tapewire.remote.sites import Site
from tapewire.tracer.context import context, refuse_in_trace
from tapewire.tracer.host_arrays import host_array
from tapewire.tracer.placement import choose_device, choose_session
from tapewire.tracer.program import StagedDef, upload
from tapewire.tracer.sources import (
    Argument,
    Capture,
    HostNumber,
    LargeConstant,
    NumberResult,
    Output,
)
from tapewire.tracer.tensor import Tensor
from tapewire.tracer.values import Remote
from tapewire.wire import commands as c

_Held = Remote | HostArray


def _refuse_python(step: Specialization) -> None:
    """Raise if each call of the step needs its Python, of which a job has none."""
    keep = "keep that in a tw.Variable"
    if step.effects:
        effect = step.effects[0]
        reason = f"{effect}\nTo mend that, {effect.remedy}"
    elif step.write_back is not None:
        reason = (
            f"changes `{step.write_back.label}`; {keep}, or return a number to have it logged. "
            "If it only fills a cache, call it once first"
        )
    elif step.changed:
        reason = f"stores to a list, a dict or a dataclass that it is given; {keep}"
    elif step.program.writes:
        reason = f"changes `{step.program.writes[0][0].label}` in place; {keep}"
    elif not step.is_shared:
        reason = f"changes `{step.guards[0].label}`; {keep}"
    else:
        return
    raise TraceError(
        f"a job runs without Python, but this step needs it on each call, as it {reason}"
    )


def _with_metrics(
    definition: Definition, program: StagedDef, slots: Sequence[Any]
) -> tuple[Definition, dict[str, int]]:
    """Return the def with an output for each number of the result, and their positions by path."""
    paths = ["value"] if program.structure is None else tree.paths(program.structure)
    for path, count in Counter(paths).items():
        if count > 1:
            raise InvalidValue(f"the step returns two numbers as {quote(path)}; rename a key")
    graph, positions = definition._graph, {}
    for path, result in zip(paths, program.results, strict=True):
        if isinstance(result, Output):
            positions[path] = result.position
            continue
        value = slots[result.slot] if isinstance(result, NumberResult) else result.value
        if not isinstance(value, bool | int | float):
            raise InvalidType(
                f"a job logs the real numbers that its step returns, and {quote(path)} is a "
                f"{type(value).__name__}"
            )
        name, constant = f"logged {len(graph.outputs)}", Constant.of(host_array(value))
        while name in graph.types:
            name += "_"
        positions[path] = len(graph.outputs)
        node = Node("constant", (), (name,), {"value": constant}, len(graph.nodes))
        types = {**graph.types, name: constant.type}
        graph = Graph(graph.inputs, (*graph.nodes, node), (*graph.outputs, name), types)
    if graph is not definition._graph:
        definition = Definition(definition._name, graph, definition._updates)
    return definition, positions


def _held(x: Any) -> _Held:
    return x._handle() if isinstance(x, Tensor) else host_array(x)


def _inputs(program: StagedDef, leaves: Sequence[Any], slots: Sequence[Any]) -> list[_Held | None]:
    """Return the value of each of the def's inputs, or None for one that comes from a feed."""
    values: list[_Held | None] = []
    for source in program.sources:
        if isinstance(source, Argument | Capture):
            values.append(_held(source.given(leaves)))
        elif type(source) is HostNumber:
            values.append(host_array(slots[source.slot], source.dtype))
        else:
            values.append(source.array if type(source) is LargeConstant else None)
    return values


def _numbered(sites: Sequence[Site | None]) -> tuple[list[str], list[int]]:
    """Return the text of each of the user's lines, and for each node the index of its own."""
    indices = {x: i for i, x in enumerate(dict.fromkeys(filter(None, sites)))}
    texts = [str(x).encode(errors="replace").decode() for x in indices]
    return texts, [-1 if x is None else indices[x] for x in sites]


def _count(steps: Any) -> int | None:
    try:
        count = None if steps is None else operator.index(steps)
    except TypeError:
        raise InvalidType(f"steps is an int or None, not {quote(steps)}") from None
    if count is not None and not 0 <= count < 2**53:
        raise InvalidValue(f"a job's steps are from 0 up to 2**53, not {count}")
    return count


def submit(
    name: str, step: Callable[..., Any], *args: Any, steps: int | None = None, state: Any = None
) -> Job:
    """Have the server call `step(*args)` again and again. Returns a `Job` once that is durable.

    It ends after `steps` calls, when one of its feeds closes, when a call fails, or when it is
    cancelled. It holds the variables and tensors that it uses. On a standing server, it outlasts
    this script and a restart.

    Args:
        name: The job's name, which must be free.
        step: The function to repeat, which is traced once. The numbers that it returns are logged.
        *args: Its arguments, which are the same for every call.
        steps: The most calls to make, or None for no limit.
        state: A tree to save as the checkpoint `name`: now, about once a minute, and at the end.
            Only its variables, generators and optimizers change; its numbers and strings stay as
            they are now.

    Examples:
        >>> w = tw.Variable(0.0)
        >>> def step(target):
        ...     loss, slope = tw.value_and_grad(lambda w: (w - target) ** 2)(w)
        ...     w.assign_sub(0.25 * slope)
        ...     return loss
        >>> job = tw.submit("descent", step, 3.0, steps=50, state={"w": w})
        >>> job.wait()
        >>> print(f"{tw.load('descent')['w']:.3f}")
        3.000
        >>> job.delete()
    """
    refuse_in_trace("submit a job", "do that between calls")
    check_name(name, "a job's name")
    if not callable(step):
        raise InvalidType(
            f"tw.submit takes the step function itself, not a {type(step).__name__}; write "
            "tw.submit(name, step, *args), and leave calling it to the server"
        )
    count = _count(steps)
    kept, strings = ({}, {}) if state is None else checkpoints._contents(state)
    function = step if isinstance(step, Function) else Function(step)
    specialization, arguments, slots = function._prepare(args)
    _refuse_python(specialization)
    program = specialization.program
    definition, sites = (
        program._checked if context.checks_numerics else (program.definition, program.sites)
    )
    definition, metrics = _with_metrics(definition, program, slots)
    leaves = [*arguments.leaves, *(arguments.state_leaves if specialization.state.slots else ())]
    inputs = _inputs(program, leaves, slots)
    session = choose_session([*inputs, *kept.values()], program.sessions)
    device = choose_device(inputs, session)
    if session._is_embedded:
        warnings.warn(
            f"the job {quote(name)} is on the embedded server, so it ends with this script; to "
            "keep it running, start `tapewire serve` and connect to that",
            stacklevel=2,
        )

    def remote(x: _Held) -> Remote:
        return x if isinstance(x, Remote) else upload(x, session, device)

    operands = [None if x is None else remote(x) for x in inputs]
    tensors = {key: remote(x) for key, x in kept.items()}
    handle = session._register(definition)
    session.sync()  # a job must not start from an update that has failed
    command = c.Submit(
        name,
        handle.name,
        [None if x is None else x.name for x in operands],
        device.name,
        program.takes,
        program.puts,
        count,
        metrics,
        {key: x.name for key, x in tensors.items()},
        strings,
        *_numbered(sites),
    )
    session._channel.ask(command, sites)
    return Job._of(session, name)
