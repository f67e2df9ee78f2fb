"""ortcore: a Python runtime for ONNX models, with hardware plugins.

Names load at first use, so that `import ortcore` costs nothing to a program that never opens a
model.
"""

import importlib
import importlib.util
from typing import TYPE_CHECKING

__version__ = "0.1.0"

# Public names from outside `ortcore.api`, and the modules that define them.
_EXTENSIONS = {
    "install_as_onnxruntime": "ortcore.alias",
}

if TYPE_CHECKING:
    from ortcore.alias import install_as_onnxruntime as install_as_onnxruntime
    from ortcore.api import *  # noqa: F403
else:

    def __getattr__(name):
        if name == "__all__":
            return [*importlib.import_module("ortcore.api").__all__, *_EXTENSIONS]
        if name.startswith("_") or not name.isidentifier():
            raise AttributeError(f"module 'ortcore' has no attribute {name!r}")
        if name not in _EXTENSIONS and importlib.util.find_spec(f"ortcore.{name}"):
            return importlib.import_module(f"ortcore.{name}")
        value = getattr(importlib.import_module(_EXTENSIONS.get(name, "ortcore.api")), name)
        globals()[name] = value
        return value

    def __dir__():
        return sorted({*globals(), *__getattr__("__all__")})
