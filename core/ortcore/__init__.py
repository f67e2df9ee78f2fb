"""ortcore: a Python runtime for ONNX models, with hardware plugins.

Names load at first use, so that `import ortcore` costs nothing to a program that never opens a
model.
"""

import importlib
import importlib.util
from typing import TYPE_CHECKING

# Public names from outside `ortcore.api`, and the modules that define them.
_EXTENSIONS = {
    "check": "ortcore.tools.check",
    "custom_op": "ortcore.custom",
    "install_as_onnxruntime": "ortcore.alias",
    "memory_profile": "ortcore.tools.memory",
    "register_plugin": "ortcore.discovery",
    "tune": "ortcore.tools.tune",
}

if TYPE_CHECKING:
    from ortcore.alias import install_as_onnxruntime as install_as_onnxruntime
    from ortcore.api import *  # noqa: F403
    from ortcore.custom import custom_op as custom_op
    from ortcore.discovery import register_plugin as register_plugin
    from ortcore.tools.check import check as check
    from ortcore.tools.memory import memory_profile as memory_profile
    from ortcore.tools.tune import tune as tune

    __version__: str
else:

    def __getattr__(name):
        if name == "__all__":
            return [*importlib.import_module("ortcore.api").__all__, *_EXTENSIONS]
        if name == "__version__":
            return importlib.import_module("importlib.metadata").version("ortcore")
        if name.startswith("_") or not name.isidentifier():
            raise AttributeError(f"module 'ortcore' has no attribute {name!r}")
        if name not in _EXTENSIONS and importlib.util.find_spec(f"ortcore.{name}"):
            return importlib.import_module(f"ortcore.{name}")
        value = getattr(importlib.import_module(_EXTENSIONS.get(name, "ortcore.api")), name)
        globals()[name] = value
        return value

    def __dir__():
        return sorted({*globals(), *__getattr__("__all__")})
