"""One module of builders for each family of operators. Importing them fills the registry."""

import importlib
import pkgutil

from ortcore_coreml.builders.table import BUILDERS

for _family in pkgutil.iter_modules(__path__, f"{__name__}."):
    importlib.import_module(_family.name)

__all__ = ["BUILDERS"]
