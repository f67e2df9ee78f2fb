"""The NumPy plugin: runs every operator, and takes whatever other providers leave."""

from collections.abc import Iterable

from ortcore.plugin import Operator, Provider, hookimpl
from ortcore_numpy.provider import NumPyProvider


@hookimpl
def ortcore_providers() -> Iterable[type[Provider]]:
    return [NumPyProvider]


@hookimpl
def ortcore_operators() -> Iterable[Operator]:
    from ortcore_numpy.definitions import OPERATORS

    return OPERATORS
