"""How a QNN graph's ports map to its partition's, and the values for which it is right."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from ortcore.plugin import Array, Declined

FLOAT16_MAX = 65504.0
# The NPU has no infinity: an overflow gives float16's largest value or more.
LARGEST_RESULT = 65472.0
INT32_MAX = 2**31 - 1


@dataclass(frozen=True)
class Limit:
    """A range for all values of a tensor, or for their magnitudes. NaN is outside it."""

    low: float
    high: float
    # What a value outside it means.
    reason: str
    absolute: bool = False

    def holds(self, array: Array) -> bool:
        values = np.abs(array, dtype=np.float64) if self.absolute else array
        return bool(self.low <= values.min().item() and values.max().item() <= self.high)


def input_limit(name: str, dtype: np.dtype[np.generic]) -> Limit:
    if dtype.kind == "f":
        return Limit(-FLOAT16_MAX, FLOAT16_MAX, f"{name!r} is not finite or does not fit float16")
    return Limit(-INT32_MAX, INT32_MAX, f"{name!r} does not fit the NPU's 32-bit integers")


def output_limit(name: str) -> Limit:
    reason = f"the result {name!r}, or a value within its partition, overflows float16"
    return Limit(-LARGEST_RESULT, LARGEST_RESULT, reason)


@dataclass(frozen=True)
class Interface:
    """Names are those of the QNN graph, which has further outputs just for `limits`."""

    # The position among the partition's inputs that feeds each one.
    inputs: Mapping[str, int]
    outputs: Sequence[str]
    limits: Sequence[tuple[str, Limit]]

    def check(self, arrays: Mapping[str, Array]) -> None:
        for name, limit in self.limits:
            if name in arrays and not limit.holds(arrays[name]):
                raise Declined(limit.reason)

    def to_json(self) -> str:
        return json.dumps(dataclasses.asdict(self))

    @classmethod
    def from_json(cls, text: str) -> Self:
        given = json.loads(text)
        limits = [(name, Limit(**limit)) for name, limit in given["limits"]]
        return cls(given["inputs"], given["outputs"], limits)
