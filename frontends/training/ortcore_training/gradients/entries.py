"""The entries of the small integer tensors from which exporters build shapes."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import TypeAlias

import onnx_ir as ir

from ortcore.plugin import attributes, axis_slices, constant, static_shape, tensor_dtype
from ortcore_training.gradients.sizes import Dim, Size, Unknowns, product, quotient

# A Size is never negative, so None stands for any entry that might be.
_Entry: TypeAlias = Dim | None

_MAX_ENTRIES = 64
_TYPES = ir.DataType.INT64, ir.DataType.BOOL
_ELEMENTWISE = "Add", "Mul", "Div", "Equal", "Where"


def _length(value: ir.Value | None) -> int | None:
    shape = static_shape(value)
    if shape is None or len(shape) > 1 or sum(shape) > _MAX_ENTRIES:
        return None
    return shape[0] if shape else 1


def _is_natural(entry: Dim) -> bool:
    return isinstance(entry, Size) or entry >= 0


class Entries:
    def __init__(
        self, unknowns: Unknowns, shape_of: Callable[[ir.Value], Sequence[Dim] | None]
    ) -> None:
        self._unknowns = unknowns
        self._shape_of = shape_of
        self._known: dict[ir.Value, Sequence[_Entry]] = {}

    def sizes(self, value: ir.Value | None) -> list[Dim]:
        """The entries, with a new unknown for each that is not followed."""
        return [self._unknowns.fresh() if entry is None else entry for entry in self._of(value)]

    def total(self, terms: Sequence[Dim]) -> Dim:
        number = sum(term for term in terms if isinstance(term, int))
        counts = Counter(term for term in terms if isinstance(term, Size))
        if not counts:
            return number
        if len(counts) == 1 and not number:
            return product(next(iter(counts.items())))
        return self._unknowns.of("Add", number, frozenset(counts.items()))

    def follow(self, node: ir.Node) -> None:
        output = node.outputs[0]
        if not node.domain and tensor_dtype(output) in _TYPES and _length(output) is not None:
            found = self._compute(node)
            if len(found) == _length(output):
                self._known[output] = found

    def _of(self, value: ir.Value | None) -> list[_Entry]:
        if value is None or (length := _length(value)) is None:
            raise ValueError("it is not a short vector")
        if (array := constant(value)) is not None and array.dtype.kind in "ib":
            return list(map(int, array.flat))
        known = self._known.get(value, [None] * length)
        return [entry and self._unknowns.resolved(entry) for entry in known]

    def _integers(self, value: ir.Value | None) -> list[int]:
        entries = self._of(value)
        numbers = [entry for entry in entries if isinstance(entry, int)]
        if len(numbers) < len(entries):
            raise ValueError("it is not constant")
        return numbers

    def _compute(self, node: ir.Node) -> Sequence[_Entry]:
        op_type, (first, *others) = node.op_type, node.inputs
        if op_type == "Shape" and first is not None:
            given = attributes(node)
            return (self._shape_of(first) or ())[given["start"] : given.get("end")]
        if op_type in ("Identity", "Reshape", "Squeeze", "Unsqueeze"):
            return self._of(first)
        if op_type == "Cast" and tensor_dtype(node.outputs[0]) == ir.DataType.INT64:
            return self._of(first)
        if op_type == "Concat":
            return [entry for value in node.inputs for entry in self._of(value)]
        if op_type == "Gather":
            return [self._of(first)[index] for index in self._integers(others[0])]
        if op_type == "Slice":
            starts, ends, *rest = (self._integers(v) if v else None for v in others)
            entries = self._of(first)
            return entries[axis_slices([len(entries)], starts or [], ends or [], *rest)[0]]
        if op_type in _ELEMENTWISE:
            columns, length = list(map(self._of, node.inputs)), _length(node.outputs[0]) or 0
            rows = zip(*(column * length if len(column) == 1 else column for column in columns))
            return [self._combined(op_type, *row) for row in rows]
        return ()

    def _combined(self, op_type: str, a: _Entry, b: _Entry, otherwise: _Entry = None) -> _Entry:
        if op_type == "Where":
            return (b if a else otherwise) if isinstance(a, int) else None
        if a is None or b is None:
            return None
        if op_type == "Equal":
            is_decided = isinstance(a, int) and isinstance(b, int)
            return int(a == b) if is_decided or a == b or _is_natural(a) != _is_natural(b) else None
        if not _is_natural(a) or not _is_natural(b):
            return None
        if op_type == "Div":
            return quotient(a, b) or self._unknowns.of("Div", a, b)
        return self.total([a, b]) if op_type == "Add" else product([a, b])
