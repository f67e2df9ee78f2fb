"""One module for each operator family. Importing this package registers them all."""

import importlib
import pkgutil

from ortcore_numpy.table import kernels

for _family in pkgutil.walk_packages(__path__, f"{__name__}."):
    importlib.import_module(_family.name)

__all__ = ["kernels"]
