"""One or more records for each function. They drive the tests of values and of gradients."""

import importlib
import pkgutil

from tests.support.records.base import RECORDS

__all__ = ["RECORDS"]

for _family in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_family.name}")
