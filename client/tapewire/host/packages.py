"""Telling the user's code from installed libraries."""

from __future__ import annotations

import os
import sys
import sysconfig

_INSTALLED = tuple({sysconfig.get_path(x) + os.sep for x in ("stdlib", "purelib", "platlib")})


def package_of(module: str | None) -> str:
    return str(module).partition(".")[0]


def is_users(module: str | None, home: str) -> bool:
    """`home` is the traced function's package, which is the user's even if it is installed."""
    package = package_of(module)
    if package in ("tapewire", "numpy"):
        return False
    file = getattr(sys.modules.get(package), "__dict__", {}).get("__file__")
    if file is None:
        return package not in sys.stdlib_module_names
    is_home = package in (home, "__main__") and package not in sys.stdlib_module_names
    return is_home or not file.startswith(_INSTALLED)
