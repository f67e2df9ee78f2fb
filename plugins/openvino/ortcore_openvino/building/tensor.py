"""A value in an OpenVINO model under construction, and what is known of its contents."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Generic, TypeAlias, TypeVar

import numpy as np

from ortcore.plugin import Array, TensorAlgebra, Unsupported, checked_axis
from ortcore_openvino import sdk
from ortcore_openvino.building.choices import KernelChoices
from ortcore_openvino.building.magnitudes import HUGE, MODERATE, SAFE, largest_of, result_bound
from ortcore_openvino.building.ports import (
    OPSET,
    constant_port,
    converted,
    create,
    is_known_empty,
    narrowed,
    opaque,
    opaque_floats,
)

_Result = TypeVar("_Result")
Bounds: TypeAlias = tuple[int, int]
Operand: TypeAlias = "Tensor | Array | Sequence[int] | float"

FLOAT, INT, BOOL = np.dtype(np.float32), np.dtype(np.int32), np.dtype(np.bool_)
INT_RANGE: Bounds = (-(2**31), 2**31 - 1)
# OpenVINO passes integers through float32 in some kernels and fusions, which holds these.
EXACT_RANGE: Bounds = (1 - 2**24, 2**24 - 1)

_TYPE_NAMES = {
    "f32": FLOAT,
    "i32": INT,
    "boolean": BOOL,
    "u8": np.dtype("u1"),
    "i8": np.dtype("i1"),
}
# OpenVINO rewrites these where an operand is constant.
_REWRITTEN = frozenset({"Add", "Subtract", "Multiply", "Divide", "Power", "Maximum", "Minimum"})
# OpenVINO's names for ONNX's operators of two operands, where they differ.
_RENAMED = {
    "Sub": "Subtract", "Mul": "Multiply", "LessOrEqual": "LessEqual",
    "And": "LogicalAnd", "Or": "LogicalOr", "Xor": "LogicalXor",
}  # fmt: skip
# OpenVINO's Greater and GreaterEqual are true of NaN, so these swap their operands instead.
_MIRRORED = {"Greater": "Less", "GreaterOrEqual": "LessEqual"}
_NAMES_BY_TYPE = {dtype: name for name, dtype in _TYPE_NAMES.items()}


def storage_type(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The type in which the model holds an ONNX type: OpenVINO's CPU has nothing wider."""
    if dtype in _NAMES_BY_TYPE:
        return dtype
    return FLOAT if "float" in dtype.name else INT


def type_range(dtype: np.dtype[Any]) -> Bounds:
    if dtype.kind not in "iu":
        return (0, 1) if dtype == BOOL else INT_RANGE
    return int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)


class _Lazy(Generic[_Result]):
    """As `functools.cached_property`, without the lock that makes Python 3.11's slow."""

    def __init__(self, compute: Callable[[Any], _Result]) -> None:
        self._compute = compute

    def __get__(self, owner: Any, kind: Any = None) -> _Result:
        result = owner.__dict__[self._compute.__name__] = self._compute(owner)
        return result

    if TYPE_CHECKING:

        def __set__(self, owner: Any, value: _Result) -> None: ...


@dataclass
class BuildState:
    """What the tensors of one model share while it is built. `checks` fills in the conditions."""

    choices: KernelChoices
    # Memory that the model reads without owning it.
    keep_alive: list[Any] = field(default_factory=list)
    # The ONNX node being lowered, as messages name it, and the OpenVINO nodes made for it.
    subject: str = ""
    nodes: list[Any] = field(default_factory=list)
    # Masks of the elements that this node gets wrong, with reasons. See `DeferredFaults`.
    faults: dict["Tensor", str] = field(default_factory=dict)
    # The type, if not float32, of that node's matrix multiplications and convolutions.
    narrow_type: str | None = None
    # The properties that the model needs of OpenVINO's CPU device.
    properties: dict[str, Any] = field(default_factory=dict)
    # By an integer input's position: its least and greatest value, and the reason.
    limits: dict[int, tuple[int, int, str]] = field(default_factory=dict)
    # The tensors, and positions of inputs, that each run checks to be finite.
    watched: dict["Tensor | int", None] = field(default_factory=dict)
    # Booleans of shape [1] that void a run if true, each with its remedy and reason.
    alarms: list[tuple["Tensor", str, str]] = field(default_factory=list)


class Tensor(TensorAlgebra):
    """Its Python operators add nodes without checks. `numbers` has the checked forms."""

    __array_ufunc__ = None  # So that NumPy never takes a tensor for an element of an array.

    def __init__(self, state: BuildState, port: Any = None, data: Array | None = None) -> None:
        self.state = state
        self.data = data
        if port is not None:
            self.port = port
        # The position of the input whose elements these all are, so the host can check them.
        self.source: int | None = None
        # Computed from shapes and constants alone.
        self.from_shapes = data is not None
        # Computed from constants alone, as dequantized weights are.
        self.is_constant = data is not None
        # The tensors, and positions of inputs, that must be finite for `peak` to hold.
        self.suspects: frozenset[Tensor | int] = frozenset()
        # A constant that OpenVINO may fuse into its neighbours. See `fusible`.
        self.is_fusible = False
        # For the direct result of a MatMul or a convolution, the axis along which a bias runs.
        self.bias_axis: int | None = None
        # For integers that were computed in float, that form.
        self.as_floats: Tensor | None = None

    @_Lazy
    def port(self) -> Any:
        """A constant's node, made at first use because many are only read while lowering."""
        data, ov = self.known(), sdk.openvino()
        if data.dtype == np.float16:
            return create("Convert", [constant_port(data)], {"destination_type": "f32"})[0]
        if not data.size:
            return ov.op.Constant(ov.Type(self.dtype), ov.Shape(data.shape), []).output(0)
        return constant_port(self._stored())

    def _stored(self) -> Array:
        data = self.known()
        if self.dtype == INT and data.dtype != INT:
            wide = data if data.dtype.kind in "iu" else data.astype(INT)
            low, high = type_range(wide.dtype)
            data = np.clip(wide, max(low, INT_RANGE[0]), min(high, INT_RANGE[1]))
        return np.asarray(data, self.dtype)

    @_Lazy
    def dtype(self) -> np.dtype[Any]:
        if self.data is not None:
            return storage_type(self.data.dtype)
        return _TYPE_NAMES[self.port.get_element_type().get_type_name()]

    @_Lazy
    def bounds(self) -> Bounds:
        """The least and greatest value that an integer tensor can hold."""
        if self.data is None:
            return type_range(self.dtype)
        return (int(self.data.min()), int(self.data.max())) if self.data.size else (0, 0)

    @_Lazy
    def non_finite(self) -> bool:
        """Whether NaN or an infinity is to be expected, as after a mask of minus infinity."""
        return self.data is not None and self.is_float and self.peak >= HUGE

    @_Lazy
    def peak(self) -> float:
        """A bound on the absolute values, unless `non_finite`."""
        if self.data is not None and self.is_float:
            return largest_of(self.data)
        return MODERATE if self.is_float else max(map(abs, self.bounds))

    @_Lazy
    def hidden(self) -> "Tensor":
        """This tensor, in a form that OpenVINO's passes leave alone if it is a constant."""
        if self.is_fusible or not self.is_constant or not all(self.dims):
            return self
        if self.state.choices.all_bfloat16 and self._needs_float32():
            return self
        result = copy.copy(self)
        is_known = self.data is not None and self.is_float
        result.port = opaque_floats(self._stored()) if is_known else opaque(self.port)
        return result

    def _needs_float32(self) -> bool:
        """In bfloat16 a mask's lowest float is infinite, and one factor biases every element."""
        is_number = self.is_float and self.data is not None and self.data.size == 1
        return self.non_finite or (is_number and self._stored().view(np.uint32).item() % 2**16 != 0)

    @_Lazy
    def dims(self) -> tuple[int | None, ...]:
        if self.data is not None:
            return self.data.shape
        shape = self.port.get_partial_shape()
        if shape.rank.is_dynamic:
            raise Unsupported("the rank of an operand depends on the data")
        return tuple([dim.get_length() if dim.is_static else None for dim in shape])

    @property
    def rank(self) -> int:
        return len(self.dims)

    @property
    def is_float(self) -> bool:
        return self.dtype == FLOAT

    def known(self) -> Array:
        if self.data is None:
            raise Unsupported("an operand that must be constant is not")
        return self.data

    def integers(self) -> list[int]:
        return [int(item) for item in self.known().flat]

    def axis(self, axis: int, extra: int = 0) -> int:
        """`axis` counted from the front, in a tensor with `extra` more axes than this."""
        return checked_axis(axis, self.rank + extra)

    def constant(self, value: Any, dtype: Any = None) -> "Tensor":
        """A constant in the same model, by default of this tensor's type."""
        return Tensor(self.state, data=np.asarray(value, dtype or self.dtype))

    def to(self, dtype: np.dtype[Any]) -> "Tensor":
        """A plain conversion, for values that the new type can hold."""
        if dtype == self.dtype:
            return self
        if self.data is not None and self.data.size <= 2**16:
            return self.constant(self.data.astype(dtype), dtype)
        if dtype == FLOAT and self.as_floats:
            return self.as_floats
        if self.dtype == BOOL and self.state.choices.uses_integer_kernels:
            # The passes for those would take the conversion for a dequantization, and fail.
            result = where(self, self.constant(1, dtype), self.constant(0, dtype))
            return result.between(0, 1)
        result = op("Convert", self, destination_type=_NAMES_BY_TYPE[dtype])
        if not self.is_float and dtype != FLOAT:
            result.bounds, result.source = self.bounds, self.source
        return result

    def between(self, low: int, high: int) -> "Tensor":
        """Record the least and the greatest value that these integers can have."""
        self.bounds = low, high
        return self

    def combine(self, op_type: str, other: Operand) -> "Tensor":
        if op_type == "Div":
            return divide(self, other)
        if op_type in _MIRRORED:
            return elementwise(_MIRRORED[op_type], other, self)
        return elementwise(_RENAMED.get(op_type, op_type), self, other)

    def __rtruediv__(self, other: Operand) -> "Tensor":
        return divide(other, self)

    def __invert__(self) -> "Tensor":
        return op("LogicalNot", self)


def barrier(x: Tensor) -> Tensor:
    """`x` behind an addition of zero, which OpenVINO's passes neither remove nor look through."""
    return x + 0


def fusible(x: Tensor) -> Tensor:
    """Mark a constant that OpenVINO may fuse, such as a bias. Others are hidden from its passes."""
    if not x.is_constant:
        return x
    result = copy.copy(x)
    result.is_fusible, result.hidden = True, result
    return result


def _tensors(operands: Sequence[Operand], *, alike: bool = False) -> list[Tensor]:
    """Plain numbers become int32 or float32, or if `alike` the type of the last tensor."""
    last = next(operand for operand in reversed(operands) if isinstance(operand, Tensor))

    def tensor(value: Any) -> Tensor:
        if alike:
            return last.constant(value)
        array = np.asarray(value)
        is_list = isinstance(value, list | tuple | range)
        return last.constant(array, INT if is_list else storage_type(array.dtype))

    return [operand if isinstance(operand, Tensor) else tensor(operand) for operand in operands]


def ops(name: str, *operands: Operand, opset: int = OPSET, **attributes: Any) -> list[Tensor]:
    """The outputs of a new OpenVINO node. At least one operand is a tensor."""
    inputs = _tensors(operands)
    state = inputs[0].state
    if name == "Abs" and inputs[0].rank == 1:
        # OpenVINO would apply it to the parts of a Concat, for the Concat's other readers too.
        inputs = [barrier(inputs[0])]
    narrow = state.narrow_type if name == "MatMul" or "Convolution" in name else None
    ports = [narrowed(t.port, t.data, narrow) if narrow else t.port for t in inputs]
    ports = create(name, ports, attributes, opset)
    state.nodes.append(ports[0].get_node())
    ports = converted(ports, "f32") if narrow else ports
    if any(map(is_known_empty, ports)):
        raise Unsupported("OpenVINO's compiler crashes on tensors known to be empty")
    results = [Tensor(state, port) for port in ports]
    for result in results:
        result.from_shapes = all(tensor.from_shapes for tensor in inputs)
        result.is_constant = all(tensor.is_constant for tensor in inputs)
        if result.port.get_element_type().is_real():
            _bound(result, name, inputs)
    return results


def _bound(result: Tensor, name: str, operands: Sequence[Tensor]) -> None:
    """Work out what must be checked for `result` to be finite, and how large it then is."""
    if any(x.non_finite for x in operands):
        result.non_finite = True
        return
    result.suspects = frozenset().union(*[x.suspects for x in operands])
    peak = result_bound(name, operands, [x.peak for x in operands])
    if peak is not None and peak >= SAFE:
        loose = [x for x in operands if x.data is None and x.peak > MODERATE]
        result.suspects |= frozenset(loose)
        peak = result_bound(name, operands, [MODERATE if x in loose else x.peak for x in operands])
    if peak is None or peak >= SAFE:
        result.suspects = frozenset({result})
    else:
        result.peak = peak


def op(name: str, *operands: Operand, **attributes: Any) -> Tensor:
    return ops(name, *operands, **attributes)[0]


def elementwise(name: str, *operands: Operand, **attributes: Any) -> Tensor:
    tensors = _tensors(operands, alike=True)
    is_shape = not tensors[0].is_float and all(x.from_shapes for x in tensors)
    if name in _REWRITTEN and not is_shape and not all(x.is_constant for x in tensors):
        tensors = [x.hidden for x in tensors]
    return op(name, *tensors, auto_broadcast="numpy", **attributes)


def divide(a: Operand, b: Operand) -> Tensor:
    """Integers round towards zero."""
    result = elementwise("Divide", a, b, m_pythondiv=False)
    if result.is_float or not result.from_shapes:
        # OpenVINO would multiply by the reciprocal, which Floor can tell apart.
        result.port.get_node().get_rt_info()["nonconvertable_divide_0"] = True
    return result


def where(condition: Tensor, a: Operand, b: Operand) -> Tensor:
    """Two plain numbers are taken as floats."""
    if not isinstance(a, Tensor) and not isinstance(b, Tensor):
        a = condition.constant(a, FLOAT)
    return op("Select", condition, *_tensors([a, b], alike=True), auto_broadcast="numpy")


def equal(a: Operand, b: Operand) -> Tensor:
    return elementwise("Equal", a, b)


def maximum(a: Operand, b: Operand) -> Tensor:
    return elementwise("Maximum", a, b)


def minimum(a: Operand, b: Operand) -> Tensor:
    return elementwise("Minimum", a, b)


def is_nan(x: Tensor) -> Tensor:
    """With AVX2, OpenVINO's own IsNaN spoils the results of a kernel that it is fused into."""
    return elementwise("NotEqual", x, x)


def finite(x: Tensor) -> Tensor:
    return op("Abs", x) < np.inf
