"""An assembled program, as data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ortcore.plugin import Array


class Site(NamedTuple):
    """The node that an instruction works for, and why it would fail."""

    name: str
    op_type: str
    reason: str


class Continuation(NamedTuple):
    """How an output continues an input. `appends` and `spare` are registers."""

    input: int
    axis: int
    appends: int
    spare: int


class OutputSlot(NamedTuple):
    position: int
    dtype: np.dtype[Any]
    # The registers that hold its shape.
    shape: slice
    continues: Continuation | None
    # The inputs whose memory it may be.
    overwrites: tuple[int, ...]


@dataclass(frozen=True)
class Image:
    code: Array
    # Their first contents. Those for addresses are filled when the image is loaded.
    registers: Array
    # By register: kernels, and the arrays of constants. Both begin as descriptions.
    kernels: Mapping[int, Any]
    constants: Mapping[int, Any]
    dtypes: Mapping[int, np.dtype[Any]]
    # The first register of each slot of memory, and the most arguments that a kernel takes.
    slots: Sequence[int]
    arguments: int
    input_types: Sequence[np.dtype[Any]]
    # By the position of an instruction: its node, and for a yield, the outputs to make.
    sites: Mapping[int, Site]
    outputs: Mapping[int, Sequence[OutputSlot]]
    # Whether the program yields before it launches any kernel.
    starts_with_sizes: bool
