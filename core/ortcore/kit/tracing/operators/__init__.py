"""One module for each operator family. Importing this package registers them all."""

import importlib
import pkgutil

from ortcore.kit.tracing.operators.table import traced_kernels

for _family in pkgutil.iter_modules(__path__, f"{__name__}."):
    importlib.import_module(_family.name)

__all__ = ["traced_kernels"]
