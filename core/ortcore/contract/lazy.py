"""Names that load at first use, so that a session from the cache never imports ONNX's libraries."""

import importlib
from collections.abc import Callable, MutableMapping
from typing import Any


def lazy_names(namespace: MutableMapping[str, Any], *homes: str) -> Callable[[str], Any]:
    """A module's `__getattr__`, which looks for the rest of its `__all__` in ortcore's `homes`."""

    def find(name: str) -> Any:
        for home in homes if name in namespace["__all__"] else ():
            if name in (found := vars(importlib.import_module(f"ortcore.{home}"))):
                return namespace.setdefault(name, found[name])
        raise AttributeError(f"module {namespace['__name__']!r} has no attribute {name!r}")

    return find
