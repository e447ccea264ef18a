"""Building and loading generated C, with a bounded cache on disk."""

from __future__ import annotations

import _ctypes
import contextlib
import ctypes
import hashlib
import os
import shlex
import shutil
import subprocess
import tempfile
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tapewire.lru import Lru
from tapewire_service.compiler import c_source
from tapewire_service.compiler.kernel import Kernel

# None of these changes a result: no fast-math, and no multiply-add that the source did not ask for.
_FLAGS = (
    *("-O2", "-shared", "-fPIC", "-pipe", "-w", "-fopenmp-simd", "-fwrapv"),
    *("-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math"),
)
_TUNINGS = (("-march=native", "-mprefer-vector-width=512"), ("-march=native",), ())
_MAX_FILES = 4096
_PROBE = c_source.PRELUDE + "void *address(void *array) { return TW_DATA(array); }\n"


class CompilerError(Exception):
    """There is no working C compiler, or it refused the source."""


class _Library:
    """Unloaded when the last of its functions is dropped."""

    def __init__(self, path: Path) -> None:
        self._dll = ctypes.CDLL(str(path))
        weakref.finalize(self, _ctypes.dlclose, self._dll._handle).atexit = False

    def function(self, name: str, arguments: int, result: Any = None) -> Any:
        function: Any = ctypes.CFUNCTYPE(result, *[ctypes.py_object] * arguments)((name, self._dll))
        function.library = self
        return function


class CCompiler:
    """Uses `$CC`, else `cc`. Equal kernels are compiled once for each compiler and processor."""

    def __init__(self, cache: Path) -> None:
        self._cache = cache
        self._loaded: Lru[Kernel, Any] = Lru(1024)
        for tuning in _TUNINGS:
            self._command = [*shlex.split(os.environ.get("CC") or "cc"), *_FLAGS, *tuning]
            try:
                # The predefined macros name the compiler's version and the processor's features.
                macros = sorted(self._run(["-E", "-dM"], "").splitlines())
                break
            except CompilerError:
                if not tuning:
                    raise
        self._salt = repr([self._command, macros, c_source.PRELUDE])
        self._check()

    def _check(self) -> None:
        name, array = self._name(_PROBE), np.zeros(1)
        try:
            self._cache.mkdir(parents=True, exist_ok=True, mode=0o700)
            library = self._open(name) or self._build(_PROBE, [name])
        except OSError as error:
            raise CompilerError(f"the kernel cache cannot be used: {error}") from error
        if library.function("address", 1, ctypes.c_void_p)(array) != array.ctypes.data:
            raise CompilerError("this Python does not lay out arrays as the kernels expect")

    def _run(self, arguments: Sequence[str], source: str) -> str:
        try:
            command = [*self._command, "-x", "c", "-", *arguments]
            done = subprocess.run(command, input=source, capture_output=True, text=True)
        except OSError as error:
            raise CompilerError(f"{self._command[0]} cannot be run: {error.strerror}") from error
        if done.returncode:
            raise CompilerError(f"{self._command[0]} failed: {done.stderr[-2000:]}")
        return done.stdout

    def _name(self, source: str) -> str:
        return "k" + hashlib.sha256((self._salt + source).encode()).hexdigest()[:32]

    def _open(self, name: str) -> _Library | None:
        path = self._cache / f"{name}.so"
        with contextlib.suppress(OSError):
            os.utime(path)
            return _Library(path)
        return None

    def _build(self, source: str, names: Sequence[str]) -> _Library:
        """One run of the compiler for all; the library is then filed under each kernel's name."""
        self._cache.mkdir(parents=True, exist_ok=True, mode=0o700)
        with tempfile.TemporaryDirectory(dir=self._cache) as scratch:
            built = Path(scratch, "built.so")
            self._run(["-o", str(built), "-lm"], source)
            with built.open("rb") as file:
                os.fsync(file.fileno())  # loading a file that a crash left short would be fatal
            for name in names:
                copy = Path(scratch, name)
                try:
                    copy.hardlink_to(built)
                except OSError:
                    shutil.copy(built, copy)
                copy.replace(self._cache / f"{name}.so")
            library = _Library(built)
        with contextlib.suppress(OSError):  # another server may be pruning too
            files = list(self._cache.glob("*.so"))
            if len(files) > _MAX_FILES:
                for path in sorted(files, key=os.path.getmtime)[: -_MAX_FILES * 3 // 4]:
                    path.unlink()
        return library

    def load(self, kernels: Sequence[Kernel]) -> list[Any]:
        """A callable for each kernel, which takes ndarrays and releases the GIL."""
        functions = {kernel: self._loaded.get(kernel) for kernel in kernels}
        names = {
            kernel: self._name(c_source.function(kernel, "kernel"))
            for kernel, function in functions.items()
            if function is None
        }
        libraries = {name: self._open(name) for name in names.values()}
        missing = {name: kernel for kernel, name in names.items() if libraries[name] is None}
        if missing:
            source = "".join(c_source.function(kernel, name) for name, kernel in missing.items())
            built = self._build(c_source.PRELUDE + source, list(missing))
        for kernel, name in names.items():
            arguments = 1 + len(kernel.loads) + len(kernel.stores)
            function = (libraries[name] or built).function(name, arguments)
            functions[kernel] = self._loaded.put(kernel, function)
        return [functions[kernel] for kernel in kernels]
