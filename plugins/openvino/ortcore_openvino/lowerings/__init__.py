"""Importing this fills the table, one operator family a module."""

import importlib
import pkgutil

from ortcore_openvino.table import lowerings

for _family in pkgutil.iter_modules(__path__, f"{__name__}."):
    importlib.import_module(_family.name)

__all__ = ["lowerings"]
