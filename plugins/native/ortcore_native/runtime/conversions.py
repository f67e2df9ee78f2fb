"""What machine code cannot hold or make: strings, dicts, and entropy.

A program sees a string as an int64 code. Codes from zero number the call's strings, input after
input, and negative ones count from the end of the program's constant strings.
"""

import functools
import itertools
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from ortcore.plugin import Array, Declined, Executable, RunContext, Value

Keys: TypeAlias = tuple[str, ...] | tuple[int, ...]

# Below this many strings or rows, NumPy's fixed costs outweigh what it saves.
_FEW = 16
_MAX_SPELLED_KEYS = 16
_MAX_REMEMBERED = 128


@dataclass
class Conversions:
    """What Python does before and after a program. Inputs and outputs are given by position."""

    # Dicts whose values for these keys become one row of this type.
    map_inputs: dict[int, tuple[Keys, np.dtype[Any]]] = field(default_factory=dict)
    string_inputs: list[int] = field(default_factory=list)
    # Whether the program takes `encoded` of the call's strings, as two more inputs.
    reads_bytes: bool = False
    string_outputs: list[int] = field(default_factory=list)
    constant_strings: list[str] = field(default_factory=list)
    # Matrices whose rows become dicts with these keys.
    map_outputs: dict[int, Keys] = field(default_factory=dict)
    # Two more inputs from this position on have a number for each random node. See `Program`.
    chance_inputs: int = 0
    random_nodes: int = 0

    def __bool__(self) -> bool:
        return any(vars(self).values())


def encoded(strings: Sequence[str]) -> tuple[Array, Array]:
    """UTF-8 bytes and bounds: string `n` lies strictly between `bounds[n]` and `bounds[n + 1]`."""
    joined = "\0".join(["", *strings, ""])
    data = np.frombuffer(joined.encode("utf-8", "surrogatepass"), np.uint8)
    if len(strings) > _FEW:
        bounds = np.flatnonzero(data == 0)
        if len(bounds) == len(strings) + 1:
            return data, bounds
    ends, is_ascii = [0], len(data) == len(joined)
    for text in strings:
        ends.append(ends[-1] + 1 + len(text if is_ascii else text.encode("utf-8", "surrogatepass")))
    return data, np.array(ends, np.int64)


def _codes(first: int, end: int, shape: tuple[int, ...]) -> Array:
    return np.arange(first, end, dtype=np.int64).reshape(shape)


_remembered_codes = functools.lru_cache(_MAX_REMEMBERED)(_codes)


def _map_maker(keys: Keys) -> Callable[[Array], list[dict[Any, float]]]:
    if len(keys) > _MAX_SPELLED_KEYS:
        return lambda rows: [dict(zip(keys, row)) for row in rows.tolist()]
    # A dict display is three times as quick as `dict(zip(...))`. The keys are variables, so the
    # source depends on nothing but their number.
    numbers = range(len(keys))
    display = ", ".join(f"key{n}: value{n}" for n in numbers)
    targets = "".join(f"value{n}, " for n in numbers)
    # A list for each of many rows would keep the garbage collector busy.
    listed = f"rows.tolist() if len(rows) < {_FEW} else zip(*rows.T.tolist())"
    source = f"lambda rows: [{{{display}}} for {targets} in ({listed})]"
    return eval(source, {f"key{n}": key for n, key in enumerate(keys)})


class ConvertingExecutable(Executable):
    def __init__(self, inner: Executable, conversions: Conversions) -> None:
        self.notes = inner.notes
        self._inner, self._conversions = inner, conversions
        self._call = inner.__call__
        self._constants = np.array(conversions.constant_strings[::-1], object)
        self._runs = np.zeros(conversions.random_nodes, np.int64)
        self._maps: Mapping[int, Callable[[Array], Value]] = {
            position: _map_maker(keys) for position, keys in conversions.map_outputs.items()
        }

    def __call__(self, inputs: Sequence[Value], run: RunContext) -> Sequence[Value]:
        conversions = self._conversions
        strings: Sequence[str] = ()
        if conversions.map_inputs:
            inputs = self._vectorized(inputs)
        if conversions.string_inputs or conversions.reads_bytes:
            inputs, strings = self._coded(inputs)
        if count := conversions.random_nodes:
            at, entropy = conversions.chance_inputs, np.frombuffer(os.urandom(8 * count), np.uint64)
            inputs = [*inputs[:at], entropy, self._runs, *inputs[at:]]
        outputs: list[Value] = self._call(inputs, run)  # type: ignore[assignment]
        for position in conversions.string_outputs:
            outputs[position] = self._decoded(outputs[position], strings)
        for position, make in self._maps.items():
            outputs[position] = make(outputs[position])
        return outputs

    def _vectorized(self, inputs: Sequence[Value]) -> list[Value]:
        arrays = list(inputs)
        for position, (keys, dtype) in self._conversions.map_inputs.items():
            try:
                row = [*map(inputs[position].get, keys, itertools.repeat(0))]
                arrays[position] = np.array([row], dtype)
            except (TypeError, ValueError, OverflowError) as error:
                raise Declined(f"a map holds what is not a number of its type: {error}") from None
        return arrays

    def _coded(self, inputs: Sequence[Value]) -> tuple[list[Value], list[str]]:
        arrays, strings = list(inputs), list[str]()
        for position in self._conversions.string_inputs:
            array, first = arrays[position], len(strings)
            strings += array.ravel().tolist()
            make = _remembered_codes if len(strings) <= _MAX_REMEMBERED else _codes
            arrays[position] = make(first, len(strings), array.shape)
        if self._conversions.reads_bytes:
            arrays += encoded(strings)
        return arrays, strings

    def _decoded(self, codes: Array, strings: Sequence[str]) -> Array:
        table = np.array([*strings, *self._constants], object) if strings else self._constants
        return table[codes] if codes.ndim else np.array(table[codes], object)

    def stored(self) -> object:
        return self._inner.stored()

    def close(self) -> None:
        self._inner.close()
