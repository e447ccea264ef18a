"""What a device wants generated. It looks at shapes only, so reruns give the same bits."""

from __future__ import annotations

from typing import NamedTuple


class Policy(NamedTuple):
    ops: frozenset[str]
    """The elementwise ops that kernels may hold. With none, nothing is generated."""
    min_elements: int = 0
    """A plan with no region this large compiles nothing: the wait would not be repaid."""
    min_alone: int = 0
    """A lone op on fewer elements is left to the array module."""
    min_rewritten: int = 1 << 14
    """On fewer elements, traffic to memory is not worth padding or computing anything twice."""
    max_row: int = 1 << 17
    """The most elements that one task reduces along a row."""
    task_elements: int = 1 << 14
    column_rows: int = 64
    """The rows that one task reduces down their columns."""
