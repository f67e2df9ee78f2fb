"""Making `import onnxruntime` give ortcore.

The folder `path` holds a package named `onnxruntime` and its distribution metadata. It goes first
on `sys.path` and in PYTHONPATH, which is how child processes inherit the alias.
"""

import importlib
import os
import sys
from types import ModuleType

from ortcore.contract.errors import warn

NAME = "onnxruntime"
# The release whose interface ortcore follows. Libraries compare it with what they need.
VERSION = "1.32.0"

_FOLDER = os.path.join(os.path.dirname(os.path.abspath(__file__)), "path")


def install_as_onnxruntime() -> None:
    """From now on `import onnxruntime` gives ortcore, here and in Python processes started here.

    Call it before importing any library that uses ONNX Runtime. If that is too late, it warns.
    """
    sys.path[:] = _first_in(sys.path)
    inherited = os.environ.get("PYTHONPATH")
    os.environ["PYTHONPATH"] = os.pathsep.join(
        _first_in(inherited.split(os.pathsep) if inherited else [])
    )
    real = sys.modules.get(NAME)
    if real is not None and (getattr(real, "__file__", None) or "").startswith(_FOLDER):
        return
    for name in [name for name in sys.modules if name.partition(".")[0] == NAME]:
        del sys.modules[name]
    importlib.import_module(NAME)
    if real is not None:
        users = ", ".join(_holders(real)) or "whatever imported it"
        warn(
            "install_as_onnxruntime() came too late: onnxruntime is already imported, and "
            f"{users} will go on using it. Only later imports give ortcore. Call it first, or "
            "start the program with `python -m ortcore.as_onnxruntime`."
        )


def _first_in(folders: list[str]) -> list[str]:
    return [_FOLDER, *(folder for folder in folders if folder != _FOLDER)]


def _holders(real: ModuleType) -> list[str]:
    return sorted(
        name
        for name, module in list(sys.modules.items())
        if type(module) is ModuleType and any(value is real for value in vars(module).values())
    )
