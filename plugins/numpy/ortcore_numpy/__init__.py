"""The NumPy plugin: runs every operator, and takes whatever other providers leave."""

from collections.abc import Iterable

from ortcore.plugin import Provider, hookimpl
from ortcore_numpy.provider import NumPyProvider


@hookimpl
def ortcore_providers() -> Iterable[type[Provider]]:
    return [NumPyProvider]
