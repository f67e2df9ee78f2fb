"""Symbolic shapes, which show where a broadcast needs no undoing.

Each free dimension of an input is an unknown of its own, whatever its name. A size that cannot be
followed is a new unknown, which costs a reduction at run time and never a wrong answer.
"""

import contextlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import onnx_ir as ir

from ortcore.plugin import attributes, constant, dims, input_at, reduced_axes
from ortcore_training.gradients.entries import Entries
from ortcore_training.gradients.equations import explicit_terms
from ortcore_training.gradients.sizes import Dim, Unknowns, product, quotient

Shape: TypeAlias = tuple[Dim, ...]
# None stands for a size that is not followed.
_Found: TypeAlias = Sequence[Dim | None] | None

# A Slice that ends here or later reaches the end of any axis.
_ENDLESS = 2**62


class Shapes:
    def __init__(self) -> None:
        self.unknowns = Unknowns()
        self.entries = Entries(self.unknowns, self.of)
        # False within a body, whose nodes may never run.
        self.is_certain = True
        self._known: dict[ir.Value, Shape] = {}

    def of(self, value: ir.Value) -> Shape | None:
        if value not in self._known:
            self.assign(value, None)
        shape = self._known.get(value)
        return None if shape is None else tuple(map(self.unknowns.resolved, shape))

    def assign(self, value: ir.Value, found: _Found) -> None:
        """Record the value's shape, and give the value any static sizes that it lacks."""
        static = dims(value)
        if static is not None and (found is None or len(found) != len(static)):
            found = static
        if found is None:
            return
        merged = [a if a is not None else b for a, b in zip(static or found, found)]
        self._known[value] = tuple(self.unknowns.fresh() if d is None else d for d in merged)
        if (sizes := tuple(d if isinstance(d, int) else None for d in merged)) != static:
            value.shape = ir.Shape(sizes)

    def follow(self, node: ir.Node) -> None:
        rule = _RULES.get(f"{node.domain}.{node.op_type}" if node.domain else node.op_type)
        shapes = [self.of(value) for value in node.inputs if value is not None]
        # A node in a branch that never runs may be malformed.
        with contextlib.suppress(IndexError, KeyError, ValueError):
            if rule is not None and None not in shapes:
                found = rule(self, node, *shapes)
                for value in node.outputs[: None if node.op_type == "Split" else 1]:
                    self.assign(value, found)
            self.entries.follow(node)

    def equate(self, a: Dim, b: Dim) -> None:
        if self.is_certain:
            self.unknowns.equate(a, b)

    def broadcast(self, *shapes: Sequence[Dim]) -> list[Dim]:
        result: list[Dim] = [1] * max(map(len, shapes))
        for shape in shapes:
            for axis in range(-len(shape), 0):
                result[axis] = self.unknowns.broadcast(result[axis], shape[axis])
        return result


def _integers(node: ir.Node, position: int, default: Sequence[int] = ()) -> list[int]:
    value = input_at(node, position)
    if value is None:
        return list(default)
    if (array := constant(value)) is None:
        raise ValueError("the operand is not constant")
    return array.ravel().tolist()


def _matmul(s: Shapes, node: ir.Node, a: Shape, b: Shape) -> _Found:
    s.equate(a[-1], b[-min(len(b), 2)])
    return [*s.broadcast(a[:-2], b[:-2]), *a[-2:-1], *b[1:][-1:]]


def _gemm(s: Shapes, node: ir.Node, a: Shape, b: Shape, *_: Shape) -> _Found:
    given = attributes(node)
    rows, inner = a[::-1] if given["transA"] else a
    depth, columns = b[::-1] if given["transB"] else b
    s.equate(inner, depth)
    return rows, columns


def _einsum(s: Shapes, node: ir.Node, *operands: Shape) -> _Found:
    terms, result = explicit_terms(attributes(node)["equation"], list(map(len, operands)))
    sizes: dict[str, Dim] = {}
    for letter, size in zip("".join(terms), itertools.chain(*operands), strict=True):
        sizes[letter] = s.unknowns.broadcast(sizes.get(letter, 1), size)
    return [sizes[letter] for letter in result]


def _transpose(s: Shapes, node: ir.Node, x: Shape) -> _Found:
    return [x[axis] for axis in attributes(node).get("perm") or range(len(x))[::-1]]


def _reshape(s: Shapes, node: ir.Node, x: Shape, _: Shape) -> _Found:
    target = s.entries.sizes(node.inputs[1])
    if not attributes(node)["allowzero"]:
        target = [x[axis] if size == 0 else size for axis, size in enumerate(target)]
    if -1 in target:
        rest = quotient(product(x), product(size for size in target if size != -1))
        target[target.index(-1)] = s.unknowns.fresh() if rest is None else rest
    if any(isinstance(size, int) and size < 0 for size in target):
        return None
    s.equate(product(x), product(target))
    return target


def _flatten(s: Shapes, node: ir.Node, x: Shape) -> _Found:
    axis = attributes(node)["axis"]
    return product(x[:axis]), product(x[axis:])


def _squeeze(s: Shapes, node: ir.Node, x: Shape, *_: Shape) -> _Found:
    axes = reduced_axes(_integers(node, 1), len(x), 1)
    return [size for axis, size in enumerate(x) if axis not in axes] if axes else None


def _unsqueeze(s: Shapes, node: ir.Node, x: Shape, _: Shape) -> _Found:
    axes, result = _integers(node, 1), list(x)
    for axis in reduced_axes(axes, len(x) + len(axes), 1):
        result.insert(axis, 1)
    return result


def _range(s: Shapes, node: ir.Node, *_: Shape) -> _Found:
    (start,), (limit,), (step,) = map(s.entries.sizes, node.inputs)
    if (start, step) == (0, 1) and not isinstance(limit, int):
        return [limit]
    return [s.unknowns.of("Range", start, limit, step)]


def _concat(s: Shapes, node: ir.Node, *parts: Shape) -> _Found:
    axis, result = attributes(node)["axis"], list(parts[0])
    for position, column in enumerate(zip(*parts, strict=True)):
        if position == range(len(result))[axis]:
            result[axis] = s.entries.total(column)
        else:
            for size in column[1:]:
                s.equate(column[0], size)
    return result


def _split(s: Shapes, node: ir.Node, x: Shape, *_: Shape) -> _Found:
    result: list[Dim | None] = list(x)
    result[attributes(node)["axis"]] = None
    return result


def _slice(s: Shapes, node: ir.Node, x: Shape, *_: Shape) -> _Found:
    starts, ends = s.entries.sizes(node.inputs[1]), s.entries.sizes(node.inputs[2])
    axes, steps = _integers(node, 3, range(len(starts))), _integers(node, 4, [1] * len(starts))
    result = list(x)
    for axis, start, end, step in zip(axes, starts, ends, steps):
        is_open = end == x[axis] or (isinstance(end, int) and end >= _ENDLESS)
        if (start, step, is_open) != (0, 1, True):
            result[axis] = s.unknowns.of("Slice", x[axis], start, end, step)
    return result


def _pad(s: Shapes, node: ir.Node, x: Shape, *_: Shape) -> _Found:
    pads, axes = s.entries.sizes(node.inputs[1]), _integers(node, 3, range(len(x)))
    result = list(x)
    for axis, before, after in zip(axes, pads, pads[len(axes) :]):
        result[axis] = s.entries.total([x[axis], before, after])
    return result


def _tile(s: Shapes, node: ir.Node, x: Shape, _: Shape) -> _Found:
    return list(map(product, zip(x, s.entries.sizes(node.inputs[1]), strict=True)))


def _gather(s: Shapes, node: ir.Node, x: Shape, indices: Shape) -> _Found:
    axis = range(len(x))[attributes(node)["axis"]]
    return *x[:axis], *indices, *x[axis + 1 :]


def _gather_nd(s: Shapes, node: ir.Node, x: Shape, indices: Shape) -> _Found:
    if not isinstance(depth := indices[-1], int):
        return None
    return *indices[:-1], *x[attributes(node)["batch_dims"] + depth :]


def _reduce(s: Shapes, node: ir.Node, x: Shape, *_: Shape) -> _Found:
    given = attributes(node)
    axes = reduced_axes(_integers(node, 1), len(x), given["noop_with_empty_axes"])
    kept = [axis for axis in range(len(x)) if given["keepdims"] or axis not in axes]
    return [1 if axis in axes else x[axis] for axis in kept]


def _windows(s: Shapes, node: ir.Node, x: Shape, w: Shape = (), *_: Shape) -> _Found:
    given: dict[str, Any] = attributes(node)
    count, kernel = len(x) - 2, w[2:] or given["kernel_shape"]
    strides, gaps = (given.get(name) or [1] * count for name in ("strides", "dilations"))
    pads = (given["auto_pad"] in ("NOTSET", "") and given.get("pads")) or [0] * 2 * count
    result: list[Dim | None] = [x[0], w[0] if w else x[1]]
    for size, taps, stride, gap, before, after in zip(
        x[2:], kernel, strides, gaps, pads, pads[count:]
    ):
        if not isinstance(taps, int) or given.get("ceil_mode"):
            result.append(None)
            continue
        growth = 0 if "SAME" in given["auto_pad"] else before + after - (taps - 1) * gap
        is_kept = (growth, stride) == (0, 1)
        result.append(size if is_kept else s.unknowns.of("Window", size, growth, stride))
    return result


def _resize(s: Shapes, node: ir.Node, x: Shape, *_: Shape) -> _Found:
    given, result = attributes(node), list(x)
    axes = given.get("axes") or range(len(x))
    if input_at(node, 3) is None:
        for axis, scale in zip(axes, _integers(node, 2), strict=True):
            result[axis] = x[axis] if scale == 1 else s.unknowns.of("Resize", x[axis], scale)
    elif given["keep_aspect_ratio_policy"] == "stretch":
        for axis, size in zip(axes, s.entries.sizes(node.inputs[3]), strict=True):
            result[axis] = size
    else:
        return None
    return result


def _attention(s: Shapes, node: ir.Node, query: Shape, *_: Shape) -> _Found:
    return *query[:-1], None


_LIKE_FIRST = """
    Abs Acos Acosh Asin Asinh Atan Atanh BatchNormalization Cast CastLike Ceil Celu Clip Cos Cosh
    CumSum DequantizeLinear Dropout Elu Erf Exp Expm1 Floor Gelu GroupNormalization HardSigmoid
    HardSwish Identity InstanceNormalization IsInf IsNaN LayerNormalization LeakyRelu Log Log1p
    LogSoftmax LpNormalization LRN Mish Neg Not PRelu QuantizeLinear RandomNormalLike
    RandomUniformLike Reciprocal Relu RMSNormalization RotaryEmbedding Round ScatterElements
    ScatterND Selu Shrink Sigmoid Sign Sin Sinh Softmax Softplus Softsign Sqrt Swish Tan Tanh
    ThresholdedRelu Trilu
"""
_BROADCASTING = """
    Add And Div Equal Greater GreaterOrEqual Less LessOrEqual Max Mean Min Mod Mul Or Pow Sub Sum
    Where Xor
"""
_REDUCTIONS = "L1 L2 LogSum LogSumExp Max Mean Min Prod Sum SumSquare"

_RULES: dict[str, Callable[..., _Found]] = {
    **dict.fromkeys(_LIKE_FIRST.split(), lambda s, node, x, *_: x),
    **dict.fromkeys(_BROADCASTING.split(), lambda s, node, *shapes: s.broadcast(*shapes)),
    **dict.fromkeys((f"Reduce{name}" for name in _REDUCTIONS.split()), _reduce),
    **dict.fromkeys(("Conv", "AveragePool", "MaxPool", "LpPool"), _windows),
    **dict.fromkeys(
        ("GlobalAveragePool", "GlobalMaxPool"), lambda s, node, x: (*x[:2], *[1] * len(x[2:]))
    ),
    "Attention": _attention,
    "Concat": _concat,
    "ConstantOfShape": lambda s, node, _: s.entries.sizes(node.inputs[0]),
    "ConvTranspose": lambda s, node, x, *_: (x[0], *[None] * len(x[1:])),
    "Einsum": _einsum,
    "Expand": lambda s, node, x, _: s.broadcast(x, s.entries.sizes(node.inputs[1])),
    "Flatten": _flatten,
    "Gather": _gather,
    "GatherElements": lambda s, node, x, indices: indices,
    "GatherND": _gather_nd,
    "Gemm": _gemm,
    "MatMul": _matmul,
    "Pad": _pad,
    "Range": _range,
    "Reshape": _reshape,
    "Resize": _resize,
    "Slice": _slice,
    "Split": _split,
    "Squeeze": _squeeze,
    "Tile": _tile,
    "Transpose": _transpose,
    "Unsqueeze": _unsqueeze,
    "com.microsoft.GatherBlockQuantized": lambda s, node, x, indices, *_: (
        None if attributes(node).get("gather_axis") else (*indices, *[None] * len(x[1:]))
    ),
    "com.microsoft.MatMulNBits": lambda s, node, a, *_: (*a[:-1], attributes(node)["N"]),
}
