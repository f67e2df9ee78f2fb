"""The launches behind the kit's operators, and CUDA's own operators. `kernels` has them all."""

import importlib
import pkgutil

from ortcore.plugin import traced_kernels
from ortcore_cuda.operators.table import own_kernels

for _family in pkgutil.iter_modules(__path__, f"{__name__}."):
    importlib.import_module(_family.name)

kernels = traced_kernels.extended(own_kernels)
