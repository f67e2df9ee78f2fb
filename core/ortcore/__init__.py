"""ortcore: a Python runtime for ONNX models, with hardware plugins.

Names load at first use, so that `import ortcore` costs nothing to a program that never opens a
model.
"""

import importlib
import importlib.util
from typing import TYPE_CHECKING

# Public names from outside `ortcore.api`, and the modules that define them.
_EXTENSIONS = {
    "TextModel": "ortcore_generate.model",
    "check": "ortcore_cli.tools.check",
    "custom_op": "ortcore.graph.custom_operators",
    "generate": "ortcore_generate.model",
    "install_as_onnxruntime": "ortcore.api.alias",
    "memory_profile": "ortcore_cli.tools.memory",
    "register_plugin": "ortcore.planning.discovery",
    "tune": "ortcore_cli.tools.tune",
}

if TYPE_CHECKING:
    from ortcore.api import *  # noqa: F403
    from ortcore.api.alias import install_as_onnxruntime as install_as_onnxruntime
    from ortcore.graph.custom_operators import custom_op as custom_op
    from ortcore.planning.discovery import register_plugin as register_plugin
    from ortcore_cli.tools.check import check as check
    from ortcore_cli.tools.memory import memory_profile as memory_profile
    from ortcore_cli.tools.tune import tune as tune
    from ortcore_generate.model import TextModel as TextModel
    from ortcore_generate.model import generate as generate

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
