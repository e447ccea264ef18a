"""The names that a function's code mentions."""

from __future__ import annotations

import dis
import functools
from types import CodeType
from typing import NamedTuple

_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "LOAD_ATTR", "LOAD_METHOD")


class Mentions(NamedTuple):
    globals: tuple[str, ...]
    imports: tuple[str, ...]
    names: frozenset[str]  # all that could be an attribute's
    strings: frozenset[str]
    consulted: frozenset[str]  # those that it loads for more than to count, as in `calls += 1`


@functools.lru_cache(4096)
def mentions(code: CodeType) -> Mentions:
    steps = [*dis.get_instructions(code)]
    lines = [x.positions and x.positions.lineno for x in steps]
    counting = {
        line
        for line, before, step in zip(lines[1:], steps, steps[1:], strict=False)
        if step.opname == "BINARY_OP"
        and step.argrepr in ("+=", "-=")
        and type(before.argval) is int
    }
    inner = [mentions(x) for x in code.co_consts if isinstance(x, CodeType)]
    strings = frozenset(x for x in code.co_consts if type(x) is str and x.isidentifier())
    loads = [(x, line) for x, line in zip(steps, lines, strict=True) if x.opname in _LOADS]
    return Mentions(
        globals=(
            *(x.argval for x, _ in loads if x.opname in _LOADS[:2]),
            *(n for x in inner for n in x.globals),
        ),
        imports=(
            *(x.argval for x in steps if x.opname == "IMPORT_NAME"),
            *(n for x in inner for n in x.imports),
        ),
        names=strings.union(code.co_names, *(x.names for x in inner)),
        strings=strings.union(*(x.strings for x in inner)),
        consulted=frozenset(x.argval for x, line in loads if line not in counting).union(
            *(x.consulted for x in inner)
        ),
    )


@functools.lru_cache(4096)
def attribute_loads(code: CodeType) -> dict[int, str]:
    """By the offset of each instruction that gets an attribute, that attribute's name."""
    steps = dis.get_instructions(code)
    return {x.offset: x.argval for x in steps if x.opname in (*_LOADS[3:], "IMPORT_FROM")}
