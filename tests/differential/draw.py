"""The seeded source of every choice that a generator makes."""

import functools
import zlib

import ml_dtypes
import numpy as np
import onnx

from ortcore.plugin import numpy_dtype
from tests.differential.case import NODE_NAME, Case

OLDEST_OPSET = 7
_COMMON_TYPES = {np.dtype(np.float32), np.dtype(np.int64)}
_WORDS = ["", "a", "b", "ab", "Zoo", "naïve", "two words", "0", "日本"]


@functools.cache
def _history():
    found = {}
    for schema in onnx.defs.get_all_schemas_with_history():
        found.setdefault((schema.domain, schema.name), []).append(schema)
    return {key: sorted(schemas, key=lambda s: s.since_version) for key, schemas in found.items()}


def is_float(dtype):
    return "float" in np.dtype(dtype).name


def is_integer(dtype):
    return "int" in np.dtype(dtype).name


class Draw:
    """Picks one version of an operator, then whatever else a generator asks for."""

    def __init__(self, op_type, domain, seed):
        self.op_type, self.domain = op_type, domain
        self.random = np.random.default_rng([zlib.crc32(op_type.encode()), seed])
        self._versions = _history().get((domain, op_type), [])
        oldest = 1 if domain else OLDEST_OPSET
        by_opset = {max(s.since_version, oldest): s for s in self._versions}
        usable = [(opset, s) for opset, s in by_opset.items() if not s.deprecated]
        # `schema` is None for an operator outside the standard.
        self.opset, self.schema = self.choice(usable or [(1 if domain else 21, None)])
        self.version = self.schema.since_version if self.schema else 1

    def choice(self, options):
        return options[self.random.integers(len(options))]

    def chance(self, probability=0.5):
        return bool(self.random.random() < probability)

    def maybe(self, value, probability=0.5):
        """`value`, or None to leave an input or attribute out."""
        return value if self.chance(probability) else None

    def integer(self, low, high):
        """Both ends included."""
        return int(self.random.integers(low, high, endpoint=True))

    def flag(self):
        return self.choice([None, 0, 1])

    def size(self, empty=True, most=5):
        return 0 if empty and self.chance(0.04) else self.integer(1, most)

    def shape(self, least_rank=0, most_rank=4, *, empty=True):
        return tuple(self.size(empty) for _ in range(self.integer(least_rank, most_rank)))

    def broadcastable(self, shape):
        """A shape that broadcasts to `shape`."""
        kept = shape[self.integer(0, len(shape)) :] if self.chance() else shape
        return tuple(1 if self.chance(0.25) else size for size in kept)

    def signed(self, axis, rank):
        """`axis`, sometimes counted from the back where the opset allows that."""
        return axis - rank if (self.domain or self.opset >= 11) and self.chance(0.4) else axis

    def axis(self, rank):
        return self.signed(self.integer(0, rank - 1), rank)

    def axes(self, rank, least=0):
        chosen = self.random.permutation(rank)[: self.integer(min(least, rank), rank)]
        return [self.signed(int(axis), rank) for axis in chosen]

    def dtypes(self, position=0, *, output=False):
        """The tensor types that this version allows for an input, complex ones aside."""
        formal = (self.schema.outputs if output else self.schema.inputs)[position]
        names = sorted(name[7:-1] for name in formal.types if name.startswith("tensor("))
        numbers = [getattr(onnx.TensorProto, n.upper()) for n in names if "complex" not in n]
        return [numpy_dtype(number) for number in numbers]

    def dtype(self, position=0, *, output=False, where=lambda dtype: True):
        allowed = [dtype for dtype in self.dtypes(position, output=output) if where(dtype)]
        common = [dtype for dtype in allowed if dtype in _COMMON_TYPES]
        return self.choice(common if common and self.chance(0.4) else allowed)

    def tensor(self, shape, dtype=np.float32, *, special=True, scale=3.0):
        """Moderate values, often with ties. `special` may add NaN, infinities and extremes."""
        dtype = np.dtype(dtype)
        if dtype.kind == "O":
            return np.asarray(self.random.choice(np.array(_WORDS, object), shape), object)
        if dtype.kind == "b":
            return np.asarray(self.random.random(shape) < 0.5)
        values = np.asarray(self.random.normal(0, scale, shape))
        if is_integer(dtype):
            info = ml_dtypes.iinfo(dtype)
            values = (values if info.min else abs(values)).round().clip(info.min, info.max)
            rare = [info.min, info.min + 1, info.max, info.max - 1, info.max // 2 + 2, 0]
            rare = np.array(rare, np.int64 if info.min else np.uint64).clip(info.min, info.max)
        else:
            info = ml_dtypes.finfo(dtype)
            values = (values * 2).round() / 2 if self.chance(0.25) else values
            rare = np.array([np.nan, np.inf, -np.inf, 0.0, -0.0, 1.0, -1.0, 90.0, -90.0, 1e-4])
        with np.errstate(all="ignore"):
            array = np.array(values).astype(dtype)
            if special and self.chance(0.3):
                replaced = np.asarray(self.random.random(shape) < 0.25)
                array[replaced] = self.random.choice(rare, replaced.sum()).astype(dtype)
        return array

    def indices(self, shape, size, dtype=np.int64):
        """Valid positions in a dimension of `size`, negative too where the opset allows."""
        low = -size if self.opset >= 11 else 0
        return np.asarray(self.random.integers(low, max(size, 1), shape), dtype)

    def node(self, *inputs, outputs=1, constant=(), slack=1.0, invalid=False, **named):
        """A case of one node. None leaves an input or attribute out.

        A keyword becomes an attribute or an input, whichever it is in the drawn version, and is
        dropped if only other versions have it. `constant` lists the positions of inputs that must
        be initializers.
        """
        operands = dict(enumerate(inputs))
        node = onnx.helper.make_node(
            self.op_type, [], [f"y{n}" for n in range(outputs)], NODE_NAME, domain=self.domain
        )
        formals = [formal.name for formal in self.schema.inputs] if self.schema else []
        for name, value in named.items():
            if value is None:
                continue
            if not self.schema or name in self.schema.attributes:
                node.attribute.append(self._attribute(name, value))
            elif name in formals:
                is_list = isinstance(value, list | tuple) and all(type(v) is int for v in value)
                operands[formals.index(name)] = np.asarray(value, np.int64 if is_list else None)
            elif not any(
                name in {*s.attributes, *(formal.name for formal in s.inputs)}
                for s in self._versions
            ):
                raise TypeError(f"No version of {self.op_type} has {name!r}.")
        given = {f"x{n}": np.asarray(v) for n, v in sorted(operands.items()) if v is not None}
        count = max((n + 1 for n in operands if f"x{n}" in given), default=0)
        node.input.extend(f"x{n}" if f"x{n}" in given else "" for n in range(count))
        opsets = {"": 21, self.domain: self.opset}
        constants = {f"x{n}" for n in constant}
        return Case([node], given, list(node.output), opsets, constants, slack, invalid)

    def _attribute(self, name, value):
        kind = int(self.schema.attributes[name].type) if self.schema else None
        if kind in (None, onnx.AttributeProto.TENSOR) and isinstance(value, np.ndarray):
            value = onnx.numpy_helper.from_array(value)
        elif isinstance(value, np.ndarray | np.generic):
            value = value.tolist()
        elif isinstance(value, np.dtype):
            value = onnx.helper.np_dtype_to_tensor_dtype(value)
        if kind == onnx.AttributeProto.FLOAT:
            value = float(value)
        return onnx.helper.make_attribute(name, value, attr_type=kind)
