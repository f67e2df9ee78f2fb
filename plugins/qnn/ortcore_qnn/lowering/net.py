"""A QNN graph under construction. The library validates each operator as it is added."""

import contextlib
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ortcore.plugin import Unsupported
from ortcore_qnn.binding.backend import Backend
from ortcore_qnn.binding.library import QnnError
from ortcore_qnn.binding.spec import Op, Quant, Shape, Tensor
from ortcore_qnn.interface import FLOAT16_MAX, Limit
from ortcore_qnn.lowering import layout
from ortcore_qnn.lowering.operand import FLOAT, MASK_THRESHOLD, Operand, Order, narrowed
from ortcore_qnn.lowering.ranges import Range

# Their results are elements of their first input, so they keep its quantization.
_SELECTING = {
    *("Gather", "GatherElements", "GatherNd", "StridedSlice", "Split", "Tile", "TopK"),
    *("PoolMax2d", "ReduceMax", "ReduceMin", "DepthToSpace", "SpaceToDepth"),
}
# The operators whose quantized versions agree with the standard to within rounding.
_INTEGER = {
    *("Conv2d", "Conv3d", "DepthWiseConv2d", "TransposeConv2d", "FullyConnected", "MatMul"),
    *("Relu", "ReluMinMax", "Prelu", "Sigmoid", "Tanh", "Gelu", "HardSwish", "Softmax"),
    *("ReduceMean", "ReduceSum", "LayerNorm", "InstanceNorm", "Concat", "Resize"),
    *(f"ElementWise{kind}" for kind in ("Add", "Subtract", "Multiply", "Maximum", "Minimum")),
}
# A mask's stand-in goes through these as the true value would.
_MASK_PRESERVING = _SELECTING | {
    *("Concat", "ElementWiseAdd", "ElementWiseSelect"),
    *("ElementWiseMaximum", "ElementWiseMinimum"),
}
# A larger tensor is reduced to its extremes on the device before the host checks it.
_MAX_CHECKED_ELEMENTS = 4096


class Encoding(NamedTuple):
    dtype: np.dtype[Any]
    quant: Quant


class Net:
    def __init__(self, backend: Backend, host_quantizes: bool) -> None:
        self.backend = backend
        self.host_quantizes = host_quantizes
        self.ops: list[Op] = []
        # The position of the partition's input that feeds each tensor.
        self.inputs: dict[Tensor, int] = {}
        self.limits: list[tuple[Tensor, Limit]] = []
        # What is known of tensors' values in the calls that are not declined.
        self.assumed: list[tuple[Tensor, Range]] = []
        # The node being lowered, as messages name it.
        self.subject = ""
        # Set while that node is lowered to integer arithmetic: the encoding of its result.
        self.target: Encoding | None = None
        self._computed = False
        self._derived: dict[Hashable, Tensor] = {}

    @contextlib.contextmanager
    def attempt(self, subject: str, target: Encoding | None = None) -> Iterator[None]:
        """If it fails, its limits are dropped. Its operators are dead, and go at the end."""
        self.subject, self.target, self._computed = subject, target, False
        limits, assumed = len(self.limits), len(self.assumed)
        try:
            yield
        except Unsupported:
            del self.limits[limits:], self.assumed[assumed:]
            raise
        finally:
            self.target = None

    def add(
        self, kind: str, inputs: Sequence[Tensor], outputs: Sequence[Tensor], **params: Any
    ) -> None:
        op = Op(f"{kind}_{len(self.ops)}", kind, inputs, outputs, params)
        try:
            self.backend.validate(op)
        except QnnError as error:
            raise Unsupported(f"QNN refuses {kind}: {error}", "validation") from None
        self.ops.append(op)

    def op(
        self,
        kind: str,
        inputs: Sequence[Operand | Tensor],
        shape: Sequence[int],
        order: Order | None = None,
        dtype: np.dtype[Any] | None = None,
        **params: Any,
    ) -> Operand:
        """One result of this ONNX `shape`, by default of the first input's type.

        It is stored in `order`, and so is each operand of that rank. Tensors go in as they are.
        """
        return self.op_with_results(kind, inputs, [(shape, dtype)], order, **params)[0]

    def op_with_results(
        self,
        kind: str,
        inputs: Sequence[Operand | Tensor],
        results: Sequence[tuple[Sequence[int], np.dtype[Any] | None]],
        order: Order | None = None,
        **params: Any,
    ) -> list[Operand]:
        headroom = self._headroom_after(kind, [x for x in inputs if isinstance(x, Operand)])
        tensors = [
            x
            if isinstance(x, Tensor)
            else self.tensor(x.unmasked(), order if order and x.rank == len(order) else None)
            for x in inputs
        ]
        _require_channel_scales(kind, tensors)
        selects = kind in _SELECTING or (kind == "Concat" and _share_an_encoding(tensors))
        if self.target and not selects:
            # Only the node's result has a known range, so nothing may come between.
            has_floats = any(tensor.dtype == FLOAT for tensor in tensors)
            if self._computed or kind not in _INTEGER or has_floats:
                raise Unsupported("it is not one operator on quantized tensors")
            self._computed = True
        operands = []
        for shape, dtype in results:
            axes = tuple(range(len(shape))) if order is None else order
            stored = tuple(int(shape[axis]) for axis in axes) or (1,)
            tensor = self._result(tensors[0], stored, dtype, selects)
            result = Operand(tensor, tuple(map(int, shape)), axes)
            if headroom and tensor.dtype == FLOAT:
                result = replace(result, headroom=headroom)
                self.assume(result, -FLOAT16_MAX, math.inf)  # Anything lower is masked anyway.
            operands.append(result)
        self.add(kind, tensors, [operand.tensor for operand in operands], **params)
        return operands

    def _headroom_after(self, kind: str, inputs: Sequence[Operand]) -> float:
        """Require what keeps the masks among an operator's inputs true. 0 if none is passed on."""
        masks = [x for x in inputs if x.masked]
        if kind not in _MASK_PRESERVING:
            for mask in masks:
                self.require_unmasked(mask)
            return 0.0
        headroom = min((mask.headroom for mask in masks), default=0.0)
        if masks and kind == "ElementWiseAdd":
            headroom /= 2
            for mask, other in (inputs, inputs[::-1]):
                if mask.masked:
                    self.require(other, -math.inf, headroom, "adds a large value to a mask")
        return headroom

    def _result(
        self, like: Tensor, shape: Shape, dtype: np.dtype[Any] | None, selects: bool
    ) -> Tensor:
        if self.target and not selects and dtype in (None, FLOAT):
            return Tensor(self.target.dtype, shape, self.target.quant)
        return Tensor(like.dtype, shape, like.quant) if dtype is None else Tensor(dtype, shape)

    def tensor(self, x: Operand, order: Order | None = None) -> Tensor:
        """`x` as a QNN tensor with its axes in `order`, by default ONNX's. Scalars have rank 1."""
        if x.masked:
            self.require_unmasked(x)
        order = tuple(range(x.rank)) if order is None else order
        shape, perm = x.stored(x.shape), tuple(map(x.order.index, order))
        tensor = x.tensor
        if layout.moves_elements(shape, perm):
            if x.rank > layout.USUAL_RANK:
                shape, perm = layout.merged(shape, perm)
            tensor = self._transposed(self._reshaped(tensor, shape), perm)
        tensor = self._reshaped(tensor, tuple(x.shape[axis] for axis in order) or (1,))
        if (data := tensor.data) is None:
            return tensor
        return self._once((tensor, "constant"), lambda: _prepared(tensor, data))

    def reshape(self, x: Operand, shape: Sequence[int]) -> Operand:
        sizes = tuple(map(int, shape))
        if -1 in sizes:
            sizes = tuple(x.size // -math.prod(sizes) if size == -1 else size for size in sizes)
        if math.prod(sizes) != x.size:
            raise Unsupported(f"shape {list(x.shape)} cannot become {list(sizes)}", "shape")
        if sizes == x.shape:
            return x
        if (order := layout.order_after_reshape(x, sizes)) is not None:
            return replace(x, shape=sizes, order=order)
        if x.rank > layout.USUAL_RANK:
            perm = tuple(map(x.order.index, range(x.rank)))
            stored, perm = layout.merged(x.stored(x.shape), perm)
            tensor = self._transposed(self._reshaped(x.tensor, stored), perm)
        else:
            tensor = self.tensor(x.unmasked())
        return replace(Operand.of(tensor, sizes), headroom=x.headroom)

    def recoded(self, kind: str, x: Operand, dtype: np.dtype[Any], quant: Quant | None) -> Operand:
        """`x` through an operator that changes only its type, at most once for each type."""
        source = self._flat_enough(x)

        def convert() -> Tensor:
            result = Tensor(dtype, source.shape, quant)
            self.add(kind, [source], [result])
            return result

        return replace(x, tensor=self._once((source, dtype, quant), convert)).unmasked()

    def encoded_input(self, x: Operand, encoding: Encoding) -> Operand:
        """An input of the partition, which the host passes in this encoding."""
        port = self._once(
            (x.tensor, "port", encoding),
            lambda: Tensor(encoding.dtype, x.tensor.shape, encoding.quant),
        )
        self.inputs[port] = self.inputs[x.tensor]
        return replace(x, tensor=port)

    def require(
        self, x: Operand, low: float, high: float, what: str, *, absolute: bool = False
    ) -> None:
        """Decline the calls in which a value of `x` is out of range, or refuse a constant now."""
        limit = Limit(low, high, f"{self.subject} {what}", absolute)
        if (data := x.data) is not None:
            if data.size and not limit.holds(data):
                raise Unsupported(f"it {what}", "range")
        elif x.quant:
            pass  # Integer arithmetic saturates at the ends of its range, as the model expects.
        else:
            self.limits += [(tensor, limit) for tensor in self._checked(x, limit)]
            self.assume(x, -high if absolute else low, high)

    def assume(self, x: Operand, low: float, high: float) -> None:
        """Note that `x` needs no watching for overflow on a side that is within float16."""
        self.assumed.append((x.tensor, Range(low, high)))

    def require_unmasked(self, x: Operand) -> None:
        self.require(x, MASK_THRESHOLD, math.inf, "meets a value that does not fit float16")

    def _checked(self, x: Operand, limit: Limit) -> list[Tensor]:
        """The tensors that the host reads to check a limit on `x`."""
        if x.tensor in self.inputs or x.size <= _MAX_CHECKED_ELEMENTS:
            return [x.tensor]
        if limit.absolute:
            signed = self._flat_enough(x)
            x = Operand.of(self.moved("ElementWiseAbs", signed, signed.shape))
        ends = {"ReduceMin": limit.low, "ReduceMax": limit.high}
        return [self.extreme(kind, x) for kind, end in ends.items() if math.isfinite(end)]

    def extreme(self, kind: str, x: Operand) -> Tensor:
        """The ReduceMin or ReduceMax of all of `x`."""
        source = self._flat_enough(x)
        axes = list(range(len(source.shape)))
        return self._once(
            (source, kind),
            lambda: self.moved(kind, source, (1,) * len(axes), axes=axes, keep_dims=True),
        )

    def maker(self, tensor: Tensor) -> Op | None:
        return next((op for op in reversed(self.ops) if tensor in op.outputs), None)

    def needed_for(self, results: Iterable[Tensor]) -> tuple[list[Op], set[Tensor]]:
        """The operators and the tensors from which `results` are computed."""
        needed, live = set(results), []
        for op in reversed(self.ops):
            if not needed.isdisjoint(op.outputs):
                live.append(op)
                needed.update(op.inputs)
        return live[::-1], needed

    def _flat_enough(self, x: Operand) -> Tensor:
        """The elements of `x` as they are stored, for operators that treat each alike."""
        if x.is_constant or len(x.tensor.shape) > layout.USUAL_RANK:
            return self.tensor(Operand.of(x.tensor, (x.size,)))
        return x.tensor

    def _reshaped(self, tensor: Tensor, shape: Shape) -> Tensor:
        if tensor.shape == shape:
            return tensor
        if tensor.data is not None:
            return self._once((tensor, shape), lambda: layout.reshaped_constant(tensor, shape))
        return self._once((tensor, shape), lambda: self.moved("Reshape", tensor, shape))

    def _transposed(self, tensor: Tensor, perm: Order) -> Tensor:
        key, shape = (tensor, "perm", perm), tuple(tensor.shape[axis] for axis in perm)
        if tensor.data is not None:
            return self._once(key, lambda: layout.transposed_constant(tensor, perm))
        return self._once(key, lambda: self.moved("Transpose", tensor, shape, perm=perm))

    def moved(self, kind: str, tensor: Tensor, shape: Shape, **params: Any) -> Tensor:
        result = Tensor(tensor.dtype, shape, tensor.quant)
        self.add(kind, [tensor], [result], **params)
        return result

    def _once(self, key: Hashable, make: Callable[[], Tensor]) -> Tensor:
        if key not in self._derived:
            self._derived[key] = make()
        return self._derived[key]


def _share_an_encoding(tensors: Sequence[Tensor]) -> bool:
    return len({(tensor.dtype, tensor.quant) for tensor in tensors}) == 1


def _require_channel_scales(kind: str, inputs: Sequence[Tensor]) -> None:
    """The library reads any list of scales as those of weights, by output channel."""
    for position, tensor in enumerate(inputs):
        if tensor.quant and tensor.quant.axis is not None:
            channels = len(tensor.shape) - 1 if "Conv" in kind else 0
            has_weights = "Conv" in kind or kind == "FullyConnected"
            if not (has_weights and position and tensor.quant.axis == channels):
                raise Unsupported("only Conv and MatMul weights may be quantized by output channel")


def _prepared(tensor: Tensor, data: np.ndarray[Any, Any]) -> Tensor:
    data = np.ascontiguousarray(data) if tensor.quant else narrowed(data)
    return Tensor(data.dtype, tensor.shape, tensor.quant, data)
