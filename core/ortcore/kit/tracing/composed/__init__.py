"""More operators, made of views, formulas and a few kernels. Importing this registers them all."""

import importlib
import pkgutil

from ortcore.kit.tracing.composed.table import composed_kernels

for _family in pkgutil.iter_modules(__path__, f"{__name__}."):
    importlib.import_module(_family.name)

__all__ = ["composed_kernels"]
