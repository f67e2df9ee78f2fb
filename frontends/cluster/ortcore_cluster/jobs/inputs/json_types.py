"""Arrow types for JSON values, found from all of a file's rows.

Arrow's own inference would turn `true` into 1.0 beside floats, round large integers, and give an
object that is used as a map a field for every key that any row has.
"""

import itertools
from collections import Counter
from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from ortcore_cluster.jobs.inputs.source import MAX_COLUMNS
from ortcore_cluster.jobs.types import TEXT, as_text, writable

# Deeper values are kept as JSON text: readers refuse a Parquet schema of more than 100 levels.
MAX_TYPED_DEPTH = 32
# Objects have as many as this of the keys that are rare: in under a sixteenth of the rows.
_MAX_RARE_KEYS, _RARE = 64, 16
_EXACT_FLOATS = 2**53


class Observed:
    """The values that have been seen at one place in the rows."""

    def __init__(self, depth: int = 0) -> None:
        self._depth = depth
        self._kinds: set[type] = set()
        self._low = self._high = 0
        self._items: Observed | None = None
        self._objects = 0
        self._counts = Counter[str]()
        self._has_other_keys = False
        self.fields: dict[str, Observed] = {}

    def add(self, values: Sequence[Any]) -> None:
        kinds = set(map(type, values)) - {type(None)}
        self._kinds |= kinds
        if int in kinds:
            integers = [value for value in values if type(value) is int]
            self._low, self._high = min(self._low, *integers), max(self._high, *integers)
        if self._depth > MAX_TYPED_DEPTH:
            return
        if self._kinds == {list}:
            self._items = self._items or Observed(self._depth + 1)
            self._items.add(list(itertools.chain.from_iterable(filter(None, values))))
        elif self._kinds == {dict}:
            self._add_objects([value for value in values if value is not None])

    def _add_objects(self, objects: Sequence[dict[str, Any]]) -> None:
        self._objects += len(objects)
        by_key: dict[str, list[Any]] = {}
        for key, value in itertools.chain.from_iterable(map(dict.items, objects)):
            by_key.setdefault(key, []).append(value)
        for key, values in by_key.items():
            if key not in self.fields and len(self.fields) < MAX_COLUMNS and writable(key) == key:
                self.fields[key] = Observed(self._depth + 1)
            if key in self.fields:
                self.fields[key].add(values)
                self._counts[key] += len(values)
            else:
                self._has_other_keys = True

    def regular_keys(self) -> tuple[list[str], bool]:
        """The keys that deserve a field each, and whether those are all."""
        common = [key for key in self.fields if self._counts[key] * _RARE >= self._objects]
        if len(self.fields) - len(common) > _MAX_RARE_KEYS:
            return common, False
        return list(self.fields), not self._has_other_keys

    def arrow_type(self) -> pa.DataType:
        if self._kinds == {int}:
            if self._low >= -(2**63) and self._high < 2**63:
                return pa.int64()
            return pa.uint64() if self._low >= 0 and self._high < 2**64 else TEXT
        if self._kinds in ({float}, {int, float}):
            return pa.float64() if max(-self._low, self._high) <= _EXACT_FLOATS else TEXT
        if self._kinds == {list} and self._items:
            return pa.list_(self._items.arrow_type())
        if self._kinds == {dict} and self.fields and self.regular_keys()[1]:
            return pa.struct({key: field.arrow_type() for key, field in self.fields.items()})
        if self._kinds == {bool}:
            return pa.bool_()
        return TEXT if self._kinds else pa.null()


def json_column(values: Sequence[Any], kind: pa.DataType) -> pa.Array:
    """`kind` is text, or the type that was observed for these values and perhaps others."""
    if kind == TEXT:
        return as_text(values)
    if not pa.types.is_nested(kind):
        return pa.array(values, kind)
    nulls = pa.array([value is None for value in values], pa.bool_())
    if pa.types.is_list(kind):
        offsets = pa.array([0, *itertools.accumulate(len(v or ()) for v in values)], pa.int32())
        items = list(itertools.chain.from_iterable(filter(None, values)))
        return pa.ListArray.from_arrays(offsets, json_column(items, kind.value_type), mask=nulls)
    fields = [json_column([(v or {}).get(f.name) for v in values], f.type) for f in kind]
    return pa.StructArray.from_arrays(fields, fields=list(kind), mask=nulls)
