"""The table of formats, and the steps that their decoders share.

A decoder takes a record array with one record for each block, and returns float32 values with one
row for each block.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ortcore.plugin import Array

Decoder: TypeAlias = Callable[[Array], Array]


class Format(NamedTuple):
    elements: int
    layout: np.dtype[Any]
    decode: Decoder


FORMATS: dict[str, Format] = {}


def block_format(name: str, elements: int, **fields: str) -> Callable[[Decoder], Decoder]:
    """Register a decoder. Each field is a count and a NumPy type, in the order of storage."""
    layout = []
    for field, description in fields.items():
        count, _, code = description.partition(" ")
        layout.append((field, f"<{code}", (int(count),)))

    def decorate(decode: Decoder) -> Decoder:
        FORMATS[f"gguf:{name}"] = Format(elements, np.dtype(layout), decode)
        return decode

    return decorate


def unpacked(words: Array, bits: int, run: int = 1, count: int | None = None) -> Array:
    """Each word's first `count` fields of `bits`, lowest first.

    A `run` of words gives all its first fields, then all its second ones, and so on.
    """
    shifts = bits * np.arange(count or 8 * words.itemsize // bits, dtype=words.dtype)
    fields = words.reshape(len(words), -1, 1, run) >> shifts[:, None] & (2**bits - 1)
    return fields.reshape(len(words), -1).astype(np.int16)


def scaled(scales: Array, values: Array) -> Array:
    """In float32. Each scale applies to an equal share of the values in its row."""
    groups = values.reshape(*scales.shape, -1).astype(np.float32)
    groups *= scales.astype(np.float32)[..., None]
    return groups.reshape(len(values), -1)
