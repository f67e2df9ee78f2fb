"""LSTM, GRU and RNN with their usual activations."""

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from ortcore.plugin import Unsupported, attributes
from ortcore_openvino.building import shapes
from ortcore_openvino.building.checks import assume_finite, forbid, moderate
from ortcore_openvino.building.magnitudes import MODERATE
from ortcore_openvino.building.tensor import FLOAT, Tensor, elementwise, equal, op, ops
from ortcore_openvino.table import FLOATS, MICROSOFT, all_of, lowers, only, weights_at, without

_ACTIVATIONS = {"LSTM": ["sigmoid", "tanh", "tanh"], "GRU": ["sigmoid", "tanh"], "RNN": ["tanh"]}
# Where OpenVINO's gates lie among ONNX's.
_GATES = {"LSTM": [2, 0, 3, 1], "GRU": [0, 1, 2], "RNN": [0]}


def _check_activations(node: ir.Node) -> str | None:
    given, usual = attributes(node), _ACTIVATIONS[node.op_type.removeprefix("DynamicQuantize")]
    if [name.lower() for name in given.get("activations", usual)] not in (usual, usual * 2):
        return f"OpenVINO is used only with the activations {usual}"
    return "OpenVINO clips other values than ONNX does" if "clip" in given else None


CHECK_RECURRENT = all_of(
    _check_activations,
    only(input_forget=(0,), direction=("forward", "reverse", "bidirectional"), layout=(0, 1)),
    without(inputs=(7,)),
)


@lowers(*_GATES, since=7, types=FLOATS, check=CHECK_RECURRENT)
def recurrent(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    *states: Tensor | None,
    node: ir.Node,
    direction: str = "forward",
    layout: int = 0,
    linear_before_reset: int = 0,
    **_: Any,
) -> tuple[Tensor, ...]:
    kind = node.op_type.removeprefix("DynamicQuantize")
    if {x.rank, w.rank, r.rank} != {3}:
        raise Unsupported("its input and weights are not all of rank 3")
    directions, _rows, hidden = r.dims
    if not directions or not hidden:
        raise Unsupported("the shape of its weights is not fixed")
    for operand in filter(None, (x, w, r, bias, *states)):
        if not assume_finite(moderate(operand)):
            is_tame = op("Abs", operand) < MODERATE
            forbid(~is_tame, "OpenVINO's recurrent kernels lose NaN, and may overflow")
    x = x if layout else shapes.transpose(x, 1, 0, 2)
    if x.dims[2] is None:
        x = shapes.reshape(x, [0, 0, w.dims[2] or -1], zero_copies=True)
    batch, steps = shapes.shape_of(x, [0]), shapes.shape_of(x, [1])
    if lengths:
        forbid(elementwise("NotEqual", lengths, steps), "the sequences differ in length")
    if not x.dims[1]:
        forbid(equal(steps, 0), "the sequence is empty")

    state_shape = shapes.vector(batch, directions, hidden)
    initial = [
        shapes.reshape(state if layout else shapes.transpose(state, 1, 0, 2), state_shape)
        if state
        else shapes.broadcast(x.constant(0), state_shape)
        for state in [*states, None, None][: 2 if kind == "LSTM" else 1]
    ]
    weights = [w, r, _bias(bias, r, kind, bool(linear_before_reset))]
    settings: dict[str, Any] = {"linear_before_reset": bool(linear_before_reset)}
    y, *final = ops(
        f"{kind}Sequence",
        *(x, *initial, shapes.broadcast(steps, batch)),
        *(_reordered(weight, _GATES[kind], hidden) for weight in weights),
        hidden_size=hidden,
        direction=direction,
        activations=_ACTIVATIONS[kind],
        activations_alpha=[],
        activations_beta=[],
        clip=0.0,
        **(settings if kind == "GRU" else {}),
    )
    if layout:
        return shapes.transpose(y, 0, 2, 1, 3), *final
    return shapes.transpose(y, 2, 1, 0, 3), *(shapes.transpose(state, 1, 0, 2) for state in final)


@lowers(
    "DynamicQuantizeLSTM",
    domain=MICROSOFT,
    check=all_of(CHECK_RECURRENT, weights_at(1, 2, *range(8, 12))),
)
def dynamic_quantize_lstm(
    x: Tensor, *operands: Any, node: ir.Node, **given: Any
) -> tuple[Tensor, ...]:
    """In float throughout. The weights come transposed, scaled by direction or by column."""
    weights = []
    for codes, scale, zero in zip(operands[:2], operands[7::2], operands[8::2]):
        scale, zero = (p.known().reshape(codes.dims[0], 1, -1) for p in (scale, zero))
        weights.append(x.constant(((codes.known().astype(FLOAT) - zero) * scale).swapaxes(1, 2)))
    return recurrent(x, weights[0], weights[1], *operands[2:6], node=node, **given)


def _bias(bias: Tensor | None, r: Tensor, kind: str, linear_before_reset: bool) -> Tensor:
    """ONNX has a bias for the input and one for the state, and OpenVINO has their sum."""
    directions, rows, hidden = (size or 0 for size in r.dims)
    bias = bias or shapes.broadcast(r.constant(0), [directions, 2 * rows])
    first, second = shapes.split(bias, 1, [rows, rows])
    if kind != "GRU" or not linear_before_reset:
        return first + second
    gates = shapes.part(first + second, 1, 0, 2 * hidden)
    return shapes.concat([gates, *(shapes.part(b, 1, 2 * hidden) for b in (first, second))], 1)


def _reordered(weight: Tensor, order: Sequence[int], hidden: int) -> Tensor:
    if list(order) == sorted(order):
        return weight
    return shapes.take(weight, [gate * hidden + row for gate in order for row in range(hidden)], 1)
