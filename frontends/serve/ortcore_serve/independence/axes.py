"""For each operator, the axes along which it works on each position apart from the others."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import onnx_ir as ir

from ortcore.frontend import attributes, constant, input_at
from ortcore_serve.independence.facts import ONE, Fact, NotProven, Size, product


@dataclass(frozen=True)
class Parallel:
    """Position `i` of an output's axis depends only on position `i` of the axes that map to it,
    and on the whole of the operands that have no such axis."""

    # By operand, from its axes to the first output's.
    axes: Mapping[int, Mapping[int, int]]
    # Whether a size of 1 stands for every position.
    broadcasts: bool = False
    # The outputs that this holds for, each with how much later its axes come. None means all.
    outputs: Mapping[int, int] | None = field(default_factory=lambda: {0: 0})


class Node:
    """A node, and what is known of its operands."""

    def __init__(self, node: ir.Node, operands: Sequence[Fact | None], output_rank: int) -> None:
        self.op_type, self.version = node.op_type, node.version or 0
        self.given: dict[str, Any] = attributes(node)
        self.operands = {at: fact for at, fact in enumerate(operands) if fact}
        self.rank, self.output_rank = self.operands[0].rank, output_rank
        self.output_count = len(node.outputs)
        self._node = node

    def axis(self, default: int = 0) -> int:
        return self.given.get("axis", default) % max(self.rank, 1)

    def numbers(self, position: int, attribute: str = "") -> list[Any] | None:
        """An operand that must be constant, which older opsets have as an attribute."""
        if (value := input_at(self._node, position)) is None:
            return list(self.given[attribute]) if attribute in self.given else None
        if (array := constant(value)) is None:
            raise NotProven("has an operand that is computed, and decides which axes it works on")
        return array.ravel().tolist()

    def axes(self, position: int, rank: int | None = None) -> list[int]:
        """Empty if the node names none."""
        return [axis % (rank or self.rank or 1) for axis in self.numbers(position, "axes") or ()]

    def others(self, axes: Collection[int]) -> list[int]:
        return [axis for axis in range(self.rank) if axis not in axes]

    def is_scalar(self, position: int) -> bool:
        return position not in self.operands or product(self.operands[position].sizes) == ONE


Rule: TypeAlias = Callable[[Node], Parallel]


def _same(axes: Iterable[int]) -> dict[int, int]:
    return {axis: axis for axis in axes}


def _aligned(rank: int, output_rank: int, without: Collection[int] = ()) -> dict[int, int]:
    shift = output_rank - rank
    return {axis: axis + shift for axis in range(rank) if axis + shift not in without}


def elementwise(node: Node, without: Collection[int] = ()) -> Parallel:
    axes = {at: _aligned(f.rank, node.output_rank, without) for at, f in node.operands.items()}
    return Parallel(axes, broadcasts=True, outputs=None)


def _first_operand(node: Node, without: Collection[int] = ()) -> Parallel:
    return Parallel({0: _same(node.others(without))}, outputs=None)


def _all_operands_but_on_axis(node: Node) -> Parallel:
    return Parallel(dict.fromkeys(node.operands, _same(node.others([node.axis()]))))


def _batch_first(*positions: int, outputs: int = 1) -> Rule:
    """These operands have the batch first, and the others are weights."""

    def rule(node: Node) -> Parallel:
        axes = dict.fromkeys(positions, _same([0] if node.rank >= 2 else []))
        return Parallel(axes, outputs=dict.fromkeys(range(outputs), 0))

    return rule


def _along_axis(node: Node) -> Parallel:
    flattens = node.op_type.endswith("max") and node.version < 13
    return _first_operand(node, range(node.axis(), node.rank) if flattens else [node.axis()])


def _normalization(node: Node) -> Parallel:
    return elementwise(node, range(node.axis(-1), node.rank))


def _batch_normalization(node: Node) -> Parallel:
    is_training = node.given.get("training_mode") or node.output_count > 1
    return Parallel({}) if is_training else _batch_first(0)(node)


def _reduction(node: Node) -> Parallel:
    axes = [node.axis()] if node.op_type.startswith("Arg") else node.axes(1)
    kept = node.others(axes) if axes or node.given.get("noop_with_empty_axes") else []
    return Parallel({0: _same(kept)}) if node.given["keepdims"] else _packed(kept)


def _packed(kept: Sequence[int]) -> Parallel:
    return Parallel({0: {axis: place for place, axis in enumerate(kept)}})


def _squeeze(node: Node) -> Parallel:
    # With no axes, it would drop the axis of a lone row.
    return _packed(node.others(axes) if (axes := node.axes(1)) else [])


def _unsqueeze(node: Node) -> Parallel:
    added = node.axes(1, node.output_rank)
    return Parallel({0: dict(enumerate(a for a in range(node.output_rank) if a not in added))})


def _transpose(node: Node) -> Parallel:
    return _packed(node.given.get("perm") or range(node.rank)[::-1])


def _slice(node: Node) -> Parallel:
    starts = node.operands[1].entries if 1 in node.operands else node.given["starts"]
    axes = node.axes(3) or range(node.rank if starts is None else len(starts))
    whole = [axis for at, axis in enumerate(axes) if _takes_all(node, at)]
    return _first_operand(node, set(axes) - set(whole))


def _takes_all(node: Node, at: int) -> bool:
    def entry(position: int) -> Size | None:
        operand = node.operands.get(position)
        return operand.entries[at] if operand and operand.entries else None

    start, end, step = entry(1), entry(2), entry(4) if 4 in node.operands else ONE
    return (start, step) == (Size(0), ONE) and end is not None and (end.number or 0) >= 2**31 - 1


def _pad(node: Node) -> Parallel:
    pads, axes = node.numbers(1, "pads") or [], node.axes(3) or range(node.rank)
    return _first_operand(
        node, [axis for at, axis in enumerate(axes) if any(pads[at :: len(axes)])]
    )


def _tile(node: Node) -> Parallel:
    repeats = node.operands[1].entries or [None] * node.rank
    return _first_operand(node, [axis for axis, count in enumerate(repeats) if count != ONE])


def _resize(node: Node) -> Parallel:
    axes = [axis % node.rank for axis in node.given.get("axes", range(node.rank))]
    sizes = node.operands[3].entries or () if 3 in node.operands else ()
    if any(size and size.degree for axis, size in zip(axes, sizes) if axis):
        return Parallel({})
    if 0 not in axes:
        return Parallel({0: {0: 0}})
    if sizes:
        is_stretched = node.given.get("keep_aspect_ratio_policy", "stretch") == "stretch"
        keeps = is_stretched and sizes[axes.index(0)] == node.operands[0].sizes[0]
    else:
        scales = node.numbers(1 if node.version < 11 else 2, "scales") or []
        keeps = len(scales) == len(axes) and scales[axes.index(0)] == 1
    shifts = node.given.get("coordinate_transformation_mode", "").startswith("tf_")
    return Parallel({0: _same([0] if keeps and not shifts else [])})


def _gather(node: Node) -> Parallel:
    axis, added = node.axis(), node.operands[1].rank
    data = {a: a if a < axis else a + added - 1 for a in node.others([axis])}
    return Parallel({0: data, 1: {a: axis + a for a in range(added)}})


def _gather_nd(node: Node) -> Parallel:
    batch = node.given.get("batch_dims", 0)
    return Parallel({0: _same(range(batch)), 1: _same(range(node.operands[1].rank - 1))})


def _one_hot(node: Node) -> Parallel:
    added = node.given["axis"] % node.output_rank
    return Parallel({0: {axis: axis + (axis >= added) for axis in range(node.rank)}})


def _quantization(node: Node) -> Parallel:
    if node.is_scalar(1):
        return _first_operand(node)
    return Parallel({}) if node.given.get("block_size") else _first_operand(node, [node.axis(1)])


def _matrix_product(second: int, *scalars: int) -> Rule:
    """`scalars` are quantization's parameters, which could otherwise be one for each row."""

    def rule(node: Node) -> Parallel:
        transposes = any(value for name, value in node.given.items() if name.startswith("trans"))
        if transposes or not all(map(node.is_scalar, scalars)):
            return Parallel({})
        rank, other, out = node.rank, node.operands[second].rank, node.output_rank
        if other == 1:
            return Parallel({0: _same(range(rank - 1))})
        axes = {0: _aligned(rank, out, [out - 1])}
        if rank > 1:
            axes[second] = _aligned(other, out, [out - 2])
        return Parallel(axes, broadcasts=True)

    return rule


def _gemm(second: int, bias: int) -> Rule:
    def rule(node: Node) -> Parallel:
        axes = {0: {node.given.get("transA", 0): 0}, second: {1 - node.given.get("transB", 0): 1}}
        if bias in node.operands:
            axes[bias] = _aligned(node.operands[bias].rank, 2)
        return Parallel(axes, broadcasts=True)

    return rule


def _einsum(node: Node) -> Parallel:
    terms, arrow, result = node.given["equation"].replace(" ", "").partition("->")
    if not arrow:
        return Parallel({})
    places = {label: axis for axis, label in enumerate(_labels(result, node.output_rank))}
    axes = {}
    for at, term in enumerate(terms.split(",")):
        labels = _labels(term, node.operands[at].rank)
        if len(set(labels)) < len(labels):  # A diagonal.
            return Parallel({})
        axes[at] = {axis: places[label] for axis, label in enumerate(labels) if label in places}
    return Parallel(axes, broadcasts=True)


def _labels(term: str, rank: int) -> list[str | int]:
    """The axes of an ellipsis are numbered from its end."""
    before, _, after = term.partition("...")
    return [*before, *range(rank - len(before) - len(after), 0, -1), *after]


def _recurrent(node: Node) -> Parallel:
    if node.given.get("layout"):
        return _batch_first(0, 4, 5, 6, outputs=3)(node)
    axes = {0: {1: 2}, 4: {0: 2}, 5: {1: 2}, 6: {1: 2}}
    return Parallel(axes, outputs={0: 0, 1: -1, 2: -1})


def _attention(node: Node) -> Parallel:
    axes = dict.fromkeys((0, 1, 2, 4, 5, 6), _same([0]))
    if 3 in node.operands and node.operands[3].rank == 4:  # A mask with the batch's axis.
        axes[3] = {0: 0}
    return Parallel(axes, broadcasts=True, outputs=None)


def _rules(domain: str, *groups: tuple[str, Rule]) -> dict[tuple[str, str], Rule]:
    return {(domain, name): rule for names, rule in groups for name in names.split()}


_ELEMENTWISE = """
    Abs Acos Acosh Add And Asin Asinh Atan Atanh BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor
    Cast Ceil Celu Cos Cosh Div Elu Equal Erf Exp Floor Gelu Greater GreaterOrEqual HardSigmoid
    HardSwish IsInf IsNaN LeakyRelu Less LessOrEqual Log Max Mean Min Mish Mod Mul Neg Not Or Pow
    PRelu Reciprocal RegexFullMatch Relu Round Selu Shrink Sigmoid Sign Sin Sinh Softplus Softsign
    Sqrt StringConcat Sub Sum Swish Tan Tanh ThresholdedRelu Where Xor
"""
_IMAGES = """
    AveragePool Conv ConvInteger ConvTranspose DepthToSpace GlobalAveragePool GlobalLpPool
    GlobalMaxPool GroupNormalization InstanceNormalization LpPool LRN MaxPool QLinearConv
    SpaceToDepth
"""
_REDUCTIONS = """
    ArgMax ArgMin ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin
    ReduceProd ReduceSum ReduceSumSquare
"""
_ESTIMATORS = """
    ArrayFeatureExtractor Imputer LinearClassifier LinearRegressor Normalizer Scaler SVMClassifier
    SVMRegressor TreeEnsemble TreeEnsembleClassifier TreeEnsembleRegressor
"""

# An operator that is not here may not read rows. Among them are those that mix rows by
# definition, such as DynamicQuantizeLinear, and those whose sizes depend on values.
RULES = {
    **_rules(
        "",
        (_ELEMENTWISE, elementwise),
        (f"{_IMAGES} STFT TfIdfVectorizer", _batch_first(0)),
        (_REDUCTIONS, _reduction),
        ("Clip Dropout", _first_operand),
        ("Softmax LogSoftmax Hardmax LpNormalization Split TopK", _along_axis),
        ("LayerNormalization RMSNormalization SimplifiedLayerNormalization", _normalization),
        ("Concat GatherElements ScatterElements", _all_operands_but_on_axis),
        ("QuantizeLinear DequantizeLinear", _quantization),
        ("Resize Upsample", _resize),
        ("RNN GRU LSTM", _recurrent),
        ("Attention", _attention),
        ("BatchNormalization", _batch_normalization),
        ("CumSum", lambda n: _first_operand(n, n.axes(1))),
        ("Einsum", _einsum),
        ("Gather", _gather),
        ("GatherND", _gather_nd),
        ("Gemm", _gemm(1, 2)),
        ("GridSample", _batch_first(0, 1)),
        ("MatMul", _matrix_product(1)),
        ("MatMulInteger", _matrix_product(1, 2)),
        ("OneHot", _one_hot),
        ("Pad", _pad),
        ("QLinearMatMul", _matrix_product(3, 1, 2, 6, 7)),
        ("Slice", _slice),
        ("Squeeze", _squeeze),
        ("Tile", _tile),
        ("Transpose", _transpose),
        ("Trilu", lambda n: _first_operand(n, [n.rank - 2, n.rank - 1])),
        ("Unsqueeze", _unsqueeze),
    ),
    **_rules(
        "ai.onnx.ml",
        (_ESTIMATORS, _batch_first(0, outputs=2)),
        ("Binarizer CategoryMapper LabelEncoder OneHotEncoder", _first_operand),
        ("FeatureVectorizer", lambda n: _batch_first(*n.operands)(n)),
    ),
    **_rules(
        "com.microsoft",
        ("BiasGelu FastGelu Gelu MurmurHash3 QLinearAdd QLinearMul QuickGelu", elementwise),
        ("CDist MatMulNBits QLinearAveragePool QLinearGlobalAveragePool", _batch_first(0)),
        ("SkipLayerNormalization SkipSimplifiedLayerNormalization", _normalization),
        ("QuantizeLinear DequantizeLinear", _quantization),
        ("Attention", _batch_first(0, 3, 5)),
        ("EmbedLayerNormalization", _batch_first(0, 1, 7, 8, outputs=3)),
        ("FusedConv", _batch_first(0, 3)),
        ("FusedGemm", _gemm(1, 2)),
        ("FusedMatMul", _matrix_product(1)),
        ("MultiHeadAttention", _batch_first(0, 1, 2, 4, 5, 6, 7, outputs=3)),
        ("QGemm", _gemm(3, 6)),
    ),
}
