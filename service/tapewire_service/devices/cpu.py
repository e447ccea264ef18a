"""The CPU device: NumPy, with generated C for elementwise chains."""

from __future__ import annotations

import contextlib
import logging
import os
import platform
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from tapewire.errors import ResourceExhausted
from tapewire.ir.dtypes import HostArray
from tapewire.ir.elementwise import POINTWISE
from tapewire_service.compiler.expressions import SCALAR_ON_CPU
from tapewire_service.compiler.kernel import Launch
from tapewire_service.compiler.schedule import Policy
from tapewire_service.devices.base import Device
from tapewire_service.devices.c_compiler import CCompiler, CompilerError

log = logging.getLogger(__name__)


@cache
def _find_compiler(kernel_cache: Path) -> CCompiler | None:
    try:
        return CCompiler(kernel_cache)
    except CompilerError as error:
        log.warning("The CPU runs on plain NumPy, without fused kernels, because %s", error)
        return None


def _physical_memory() -> int:
    with contextlib.suppress(AttributeError, ValueError):
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return 1 << 62


class CpuDevice(Device):
    xp = np
    is_host = True

    def __init__(self, index: int, kernel_cache: Path) -> None:
        self._compiler = _find_compiler(kernel_cache)
        self.name = f"cpu:{index}"
        self.description = f"{platform.machine()}, {os.cpu_count()} cores"
        self.kernels = "c" if self._compiler else "numpy"
        self.memory_bytes = _physical_memory()
        fusable = POINTWISE - SCALAR_ON_CPU if self._compiler else frozenset()
        self.policy = Policy(fusable, min_nodes=2, min_elements=1024)

    def active(self) -> AbstractContextManager[object]:
        return np.errstate(all="ignore")

    def launchers(self, launches: Sequence[Launch]) -> list[Callable[..., None]]:
        try:
            return self._compiler.load([x.kernel for x in launches]) if self._compiler else []
        except OSError as error:
            raise ResourceExhausted(
                f"the server cannot store a kernel: {error.strerror}"
            ) from error

    def to_host(self, array: Any) -> HostArray:
        return np.asarray(array)

    def synchronize(self) -> None:
        """Work on the CPU has finished by the time its call returns."""
