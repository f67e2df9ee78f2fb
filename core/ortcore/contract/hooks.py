"""The hooks that a plugin's entry module implements.

Every plugin is installed whichever extras were chosen, so an entry module must import quickly
and must not import its SDK.
"""

from collections.abc import Callable, Iterable
from typing import Any

import pluggy

from ortcore.contract.operators import Operator
from ortcore.contract.provider import Provider

ENTRY_POINT_GROUP = "ortcore"

hookspec = pluggy.HookspecMarker(ENTRY_POINT_GROUP)
hookimpl = pluggy.HookimplMarker(ENTRY_POINT_GROUP)


@hookspec
def ortcore_providers() -> Iterable[type[Provider]]:
    """The plugin's provider classes."""
    return ()


@hookspec
def ortcore_operators() -> Iterable[Operator | Callable[..., Any]]:
    """Operators outside the standard: `custom_op` functions, or definitions for its providers."""
    return ()
