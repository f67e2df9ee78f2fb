"""Patterns of nodes that run faster as one step.

Chains of elementwise operators, and an Add before a normalisation, need no pattern: they fuse
as they are traced.
"""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import onnx_ir as ir

from ortcore.contract.types import Array
from ortcore.graph.nodes import attributes, constant
from ortcore.kit.patterns.matching import (
    before_idle_casts,
    is_closed,
    made_by,
    other_operand,
    read_only_by,
    scalar,
)
from ortcore.kit.patterns.normalization import match_normalization, match_rms_normalization
from ortcore.kit.patterns.softmax import match_nan_guard
from ortcore.kit.tracing.arguments import Scoring
from ortcore.kit.tracing.expressions import Tensor, is_float
from ortcore.kit.tracing.operators.heads import spelled_attention
from ortcore.kit.tracing.operators.matmul import matmul, projections
from ortcore.kit.tracing.operators.normalization import is_row, normalize
from ortcore.kit.tracing.steps import Step, names
from ortcore.kit.tracing.trace import Trace


class Match(NamedTuple):
    """`function(trace, *inputs)` stands for `nodes`, and gives the last one's output."""

    nodes: Sequence[ir.Node | None]
    function: Callable[..., Any]
    inputs: Sequence[ir.Value | None]


def fuse_steps(
    steps: Mapping[ir.Node, Step], candidates: Collection[ir.Node]
) -> dict[ir.Node, Step]:
    """The steps in order, with a fused one in place of its members, under one of their nodes."""
    matcher = _Matcher(candidates)
    placed = dict(steps)
    order = {node: position for position, node in enumerate(steps)}

    def merge(match: Match, outputs: Sequence[ir.Value], place: Callable[..., ir.Node]) -> None:
        nodes = sorted(filter(None, match.nodes), key=order.__getitem__)
        members = [steps[node] for node in nodes]
        at = place(nodes, key=order.__getitem__)
        for node in nodes:
            del placed[node]
        label = steps[next(filter(None, match.nodes))].label
        known = [name for member in members for name in member.host_inputs]
        placed[at] = Step(
            match.function, names(match.inputs), names(outputs), label, members, known
        )
        matcher.free.difference_update(nodes)

    for match, outputs in matcher.projections(list(steps)):
        # Projections' weights are constants, so all can run where the first one does.
        merge(match, outputs, min)
    norms = matcher.layer_norm, matcher.rms_norm
    for pattern in (matcher.attention, *norms, matcher.linear, matcher.transpose):
        for node in steps:
            if node in matcher.free and (found := pattern(node)) and matcher.can_merge(found):
                merge(found, [*filter(None, found.nodes)][-1].outputs, max)
    return {node: placed[node] for node in steps if node in placed}


def _other(node: ir.Node, producer: ir.Node) -> ir.Value | None:
    return other_operand(node, producer.outputs[0])


class _Matcher:
    def __init__(self, candidates: Collection[ir.Node]) -> None:
        self.free = {node for node in candidates if not node.domain}

    def before(self, value: ir.Value | None, *op_types: str) -> ir.Node | None:
        node = made_by(value, *op_types)
        return node if node in self.free else None

    def after(self, node: ir.Node | None, *op_types: str) -> ir.Node | None:
        """The node's only reader, if it reads it once and is of one of these types."""
        if node is None or len(node.outputs[0].uses()) != 1:
            return None
        reader = read_only_by(node.outputs[0], *op_types)
        return reader if reader in self.free else None

    def can_merge(self, match: Match) -> bool:
        """Whether the nodes are unfused, and their inner values are read only by one another."""
        nodes = list(filter(None, match.nodes))
        is_circular = any(node.outputs[0] in match.inputs for node in nodes)
        is_free = self.free.issuperset(nodes)
        return is_free and not is_circular and is_closed(nodes)

    def projections(self, nodes: Sequence[ir.Node]) -> list[tuple[Match, list[ir.Value]]]:
        """Biased MatMuls of one input, such as attention's queries, keys and values."""
        groups: dict[Any, list[Match]] = {}
        for match in filter(None, (self.linear(node) for node in nodes if node in self.free)):
            x, weight, bias = match.inputs[0], *map(constant, match.inputs[1:])
            if weight is None or bias is None or weight.ndim != 2 or bias.shape != weight.shape[1:]:
                continue
            if is_float(weight.dtype) and weight.dtype == bias.dtype:
                groups.setdefault((x, len(weight), weight.dtype), []).append(match)
        found = []
        for (x, *_), matches in groups.items():
            if len(matches) > 1:
                members = [node for match in matches for node in match.nodes if node]
                parameters = [value for match in matches for value in match.inputs[1:]]
                sums = [add.outputs[0] for add in members[1::2]]
                found.append((Match(members, projections, [x, *parameters]), sums))
        return found

    def linear(self, node: ir.Node) -> Match | None:
        """MatMul and a constant bias."""
        add = self.after(node, "Add") if node.op_type == "MatMul" else None
        if add is None or constant(_other(add, node)) is None:
            return None
        return Match([node, add], matmul, [*node.inputs, _other(add, node)])

    def layer_norm(self, quotient: ir.Node) -> Match | None:
        """A normalisation over one axis, times gamma, and perhaps plus beta."""
        found, scale = match_normalization(quotient), self.after(quotient, "Mul")
        if found is None or scale is None or len(found.axes) != 1:
            return None
        shift = self.after(scale, "Add")
        shift = shift if shift and constant(_other(shift, scale)) is not None else None
        return Match(
            [*found.nodes, scale, shift],
            functools.partial(_layer_norm, axis=found.axes[0], epsilon=found.epsilon),
            [found.x, _other(scale, quotient), _other(shift, scale) if shift else None],
        )

    def rms_norm(self, quotient: ir.Node) -> Match | None:
        """An RMS normalisation over one axis, and any gamma. What led to it is then dead code."""
        found = match_rms_normalization(quotient)
        # In a 16-bit type the spelled form rounds each step, and its squares overflow.
        is_wide = found and found.x.dtype in (ir.DataType.FLOAT, ir.DataType.DOUBLE)
        if not found or not is_wide or len(found.axes) != 1:
            return None
        x = next(value for value in quotient.inputs if before_idle_casts(value) is found.x)
        cast = self.after(quotient, "Cast")
        cast = cast if cast and cast.outputs[0].dtype == found.x.dtype else None
        scale = self.after(cast or quotient, "Mul")
        gamma = _other(scale, cast or quotient) if scale else None
        function = functools.partial(
            _layer_norm, axis=found.axes[0], epsilon=found.epsilon, centred=False
        )
        if constant(gamma) is None:
            return Match([quotient], function, [x, None, None])
        return Match([quotient, cast, scale], function, [x, gamma, None])

    def attention(self, softmax: ir.Node) -> Match | None:
        """MatMul, scaling, a mask, Softmax, PyTorch's guard against NaN and its casts, MatMul."""
        if softmax.op_type != "Softmax":
            return None
        widening = self._exact_cast(self.before(softmax.inputs[0], "Cast"), None)
        logits = (widening or softmax).inputs[0]
        masked = self.before(logits, "Add")
        given, mask = masked.inputs if masked else (logits, None)
        if not self.before(self._unscaled(given, "Mul", "Div")[0], "MatMul"):
            given, mask = mask, given
        value, scaling, scale = self._unscaled(given, "Mul", "Div")
        if not (scores := self.before(value, "MatMul")):
            return None
        guard = self._nan_guard(softmax)
        weighing = [softmax, *guard]
        while cast := self._exact_cast(self.after(weighing[-1], "Cast"), value):
            weighing.append(cast)
        mix = self.after(weighing[-1], "MatMul")
        if mix is None or mix.inputs[0] is not weighing[-1].outputs[0]:
            return None
        q, q_scaling, q_scale = self._unscaled(scores.inputs[0], "Mul")
        k, k_scaling, k_scale = self._unscaled(scores.inputs[1], "Mul")
        divides = scaling is not None and scaling.op_type == "Div"
        function = functools.partial(
            _attention,
            axis=attributes(softmax)["axis"],
            zero_nans=bool(guard),
            q_scale=q_scale,
            k_scale=k_scale,
            scale=1.0 if divides else scale,
            divisor=scale if divides else 1.0,
        )
        nodes = [scores, q_scaling, k_scaling, scaling, masked, widening, *weighing, mix]
        return Match(nodes, function, [q, k, mix.inputs[1], mask])

    def _exact_cast(self, cast: ir.Node | None, scores: ir.Value | None) -> ir.Node | None:
        """The cast, if it is to float32, in which the kernels compute, or to the scores' type."""
        dtypes = ir.DataType.FLOAT, scores and scores.dtype
        return cast if cast and cast.outputs[0].dtype in dtypes else None

    def _unscaled(
        self, value: ir.Value | None, *op_types: str
    ) -> tuple[ir.Value | None, ir.Node | None, float]:
        """If `value` is `x * c` or `x / c` for a constant c: x, that node and c."""
        node = self.before(value, *op_types)
        if node and self.after(node, "MatMul", "Add", "Softmax", "Cast"):
            left, right = node.inputs
            if factor := scalar(right, max_rank=1):
                return left, node, factor
            if (factor := scalar(left, max_rank=1)) and node.op_type == "Mul":
                return right, node, factor
        return value, None, 1.0

    def _nan_guard(self, softmax: ir.Node) -> Sequence[ir.Node]:
        weights = softmax.outputs[0]
        guards = filter(None, map(match_nan_guard, weights.consumers()))
        return next((guard.nodes for guard in guards if guard.x is weights), ())

    def transpose(self, node: ir.Node) -> Match | None:
        """PyTorch swaps the last two axes by folding the others into one, which would copy."""
        if node.op_type != "Transpose" or attributes(node).get("perm") != (0, 2, 1):
            return None
        fold, unfold = self.before(node.inputs[0], "Reshape"), self.after(node, "Reshape")
        if not fold or not unfold or len(fold.inputs) < 2:
            return None
        return Match([fold, node, unfold], _swapped, [*fold.inputs, unfold.inputs[1]])


def _layer_norm(
    trace: Trace,
    x: Tensor,
    gamma: Tensor,
    beta: Tensor | None,
    *,
    axis: int,
    epsilon: float,
    centred: bool = True,
) -> Tensor | None:
    last = x.ndim - 1
    if not x.size or last < 0 or axis not in (-1, last) or not is_float(x.dtype):
        return None
    if not all(is_row(parameter, x, last) for parameter in (gamma, beta)):
        return None
    return normalize(trace, x, gamma, beta, last, epsilon, centred=centred)[0]


def _attention(
    trace: Trace, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, *, axis: int, **factors: Any
) -> Tensor | None:
    if axis not in (-1, q.ndim - 1):
        return None
    return spelled_attention(trace, q, k, v, mask, Scoring(**factors))


def _swapped(trace: Trace, x: Tensor, folded: Array, unfolded: Array) -> Tensor | None:
    if x.ndim < 2 or not x.size:
        return None
    *batch, rows, columns = x.shape
    if folded.tolist() not in [[n, rows, columns] for n in (-1, x.size // (rows * columns))]:
        return None
    return trace.view(x).swap_last_axes() if unfolded.tolist() == [*batch, columns, rows] else None
