"""Gradient has no kernel: sessions replace it by a backward graph, in standard operators."""

from typing import Any, NoReturn

from ortcore.plugin import NeedsShapes
from ortcore_numpy.table import TRAINING, register


@register("Gradient", domain=TRAINING, factory=True)
def wait_for_shapes(**_: Any) -> NoReturn:
    """A node is left only if its backward graph depends on shapes that a call will show."""
    raise NeedsShapes("its derivatives depend on shapes that cannot be inferred")
