"""Imports that wait for their first use, since importing is most of a small model's start."""

import importlib
import sys
from collections.abc import Callable, MutableMapping
from types import ModuleType
from typing import Any


def lazy_names(namespace: MutableMapping[str, Any], *homes: str) -> Callable[[str], Any]:
    """A module's `__getattr__`, which looks for the rest of its `__all__` in ortcore's `homes`."""

    def find(name: str) -> Any:
        for home in homes if name in namespace["__all__"] else ():
            if name in (found := vars(importlib.import_module(f"ortcore.{home}"))):
                return namespace.setdefault(name, found[name])
        raise AttributeError(f"module {namespace['__name__']!r} has no attribute {name!r}")

    return find


def import_onnx_ir() -> None:
    """Import it without sympy, which takes several times as long, and which it needs only for
    arithmetic on named sizes. Should anyone do that, sympy is imported then."""
    if "onnx_ir" in sys.modules or "sympy" in sys.modules:
        return
    stand_ins = [_Postponed(name) for name in ("sympy", "onnx_ir._symbolic_shapes")]
    try:
        for module in stand_ins:
            sys.modules.setdefault(module.__name__, module)
        importlib.import_module("onnx_ir")
    finally:
        for module in stand_ins:
            module.withdraw()


class _Postponed(ModuleType):
    """Stands for a module, which is imported when an attribute is first read."""

    def withdraw(self) -> None:
        if sys.modules.get(self.__name__) is self:
            sys.modules.pop(self.__name__, None)

    def __getattr__(self, name: str) -> Any:
        self.withdraw()
        return getattr(importlib.import_module(self.__name__), name)
