"""The modules of the alias. Each hands its names over to one of ortcore's, at first use.

The offline tools are pure Python. They come from an installed ONNX Runtime, and run on the alias.
"""

import importlib
import importlib.abc
import importlib.util
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from ortcore.api.alias import NAME, VERSION

_STATE = "ortcore.capi.onnxruntime_pybind11_state"
_TRAINING = (
    *("api", "artifacts", "onnxblock"),
    *("onnxblock.blocks", "onnxblock.loss", "onnxblock.optim"),
)
# None stands for a module with only submodules and the facts below.
_SOURCES = {
    NAME: "ortcore",
    f"{NAME}.backend": "ortcore.backend",
    f"{NAME}.backend.backend": "ortcore.backend",
    f"{NAME}.backend.backend_rep": "ortcore.backend",
    f"{NAME}.capi": None,
    f"{NAME}.capi._pybind_state": _STATE,
    f"{NAME}.capi.build_and_package_info": None,
    f"{NAME}.capi.onnxruntime_inference_collection": _STATE,
    f"{NAME}.capi.onnxruntime_pybind11_state": _STATE,
    f"{NAME}.datasets": "ortcore.datasets",
    f"{NAME}.training": "ortcore.training",
    **{f"{NAME}.training.{name}": f"ortcore.training.{name}" for name in _TRAINING},
    f"{NAME}.transformers": None,
    f"{NAME}.transformers.io_binding_helper": "ortcore.api.alias.io_binding_helper",
}
_FACTS: dict[str, dict[str, object]] = {
    NAME: {
        "__version__": VERSION,
        "version": VERSION,
        "get_version_string": lambda: VERSION,
        "package_name": NAME,
    },
    f"{NAME}.capi.build_and_package_info": {"__version__": VERSION, "package_name": NAME},
}
_TOOLS = tuple(f"{NAME}.{name}." for name in ("quantization", "tools", "transformers"))


def adopt(package: ModuleType) -> None:
    """Fill in the `onnxruntime` package, and serve its submodules."""
    if not any(isinstance(finder, _Submodules) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Submodules())
    _fill(package)


def _fill(module: ModuleType) -> None:
    own = module.__name__
    source = _SOURCES[own]

    def find(name: str) -> Any:
        if f"{own}.{name}" in _SOURCES:
            return importlib.import_module(f"{own}.{name}")
        if name == "__all__":
            return _exported(importlib.import_module(source)) if source else []
        if source is None or name.startswith("__") or f"{own}.{name}." in _TOOLS:
            raise AttributeError(f"module {own!r}, which is ortcore's, has no attribute {name!r}")
        value = vars(module)[name] = getattr(importlib.import_module(source), name)
        return value

    def names() -> list[str]:
        return sorted({*vars(module), *find("__all__")})

    vars(module).update(_FACTS.get(own, {}), __getattr__=find, __dir__=names)


def _exported(module: ModuleType) -> list[str]:
    return list(getattr(module, "__all__", [name for name in vars(module) if name[0] != "_"]))


class _Submodules(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if f"{fullname}." in _TOOLS:
            folders = [os.path.join(entry, NAME) for entry in sys.path]
            if installed := PathFinder.find_spec(fullname, folders):
                return installed
        # Only a package of the alias's own has no folder.
        is_missing_tool = f"{fullname}." in _TOOLS or (fullname.startswith(_TOOLS) and not path)
        if is_missing_tool or (fullname in _SOURCES and fullname != NAME):
            return importlib.util.spec_from_loader(fullname, self, is_package=True)
        return None

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        if name not in _SOURCES:
            raise ModuleNotFoundError(
                f"{name} is one of ONNX Runtime's offline tools, and here `onnxruntime` is "
                "ortcore. They work on top of it once they are installed: `pip install "
                "onnxruntime sympy`. `ortcore quantize` needs neither.",
                name=name,
            )
        _fill(module)
