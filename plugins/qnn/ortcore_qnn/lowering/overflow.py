"""Noticing an overflow of float16 that a later operator would hide.

The NPU has no infinity. An overflow saturates with the right sign, and later arithmetic takes that
for the true value: (x * x) / 1000 and x * x - y * y come out finite and wrong. So a tensor that
could overflow is watched, unless its readers are all right about a saturated value.
"""

import functools
import math
from collections.abc import Iterator, Sequence

from ortcore_qnn.binding.spec import Op, Tensor
from ortcore_qnn.interface import FLOAT16_MAX, LARGEST_RESULT
from ortcore_qnn.lowering import algebra as a
from ortcore_qnn.lowering.net import Net
from ortcore_qnn.lowering.operand import FLOAT, Operand
from ortcore_qnn.lowering.ranges import ANY, FLOAT16, MOVING, Range, result_range, up_to

# From a saturated value these make the right result, or one that is saturated too.
_TOLERANT = MOVING | {
    *("Relu", "ReluMinMax", "Tanh", "Sigmoid"),
    *(f"ElementWise{kind}" for kind in ("Maximum", "Minimum", "Abs", "Neg")),
}
_CHECKED = up_to(LARGEST_RESULT)


def watch_overflows(net: Net, results: Sequence[Tensor]) -> list[Tensor]:
    """The results, with a check that declines any call in which a watched tensor overflows.

    The check saturates a float result, which the host refuses. So the graph keeps the outputs of
    the ONNX model, as ONNX Runtime needs to load it.
    """
    floats = [tensor for tensor in results if tensor.dtype == FLOAT]
    for tensor in floats:
        net.assume(Operand.of(tensor), *_CHECKED)
    ops, _ = net.needed_for([*results, *(tensor for tensor, _ in net.limits)])
    if not (watched := list(_at_risk(net, ops))):
        return list(results)
    with net.attempt("a value within the partition"):
        peaks = [peak for tensor, reach in watched for peak in _peaks(net, tensor, reach)]
        peak = functools.reduce(functools.partial(a.elementwise, net, "Maximum"), peaks)
        if not floats:
            net.require(peak, -math.inf, LARGEST_RESULT, "overflows float16")
            return list(results)
        # Comparisons take a saturated value for NaN, so asking for "greater" would miss it.
        fits = a.compare(net, "LessEqual", peak, LARGEST_RESULT)
        floor = a.select(net, fits, a.LOWEST, FLOAT16_MAX)
        smallest = min(floats, key=lambda tensor: tensor.nbytes)
        marked = net.tensor(a.elementwise(net, "Maximum", Operand.of(smallest), floor))
    return [marked if tensor is smallest else tensor for tensor in results]


def _at_risk(net: Net, ops: Sequence[Op]) -> Iterator[tuple[Tensor, Range]]:
    known: dict[Tensor, Range] = {}
    for tensor, assumed in net.assumed:
        known[tensor] = known.get(tensor, ANY).within(assumed)
    ranges: dict[Tensor, Range] = {}

    def note(tensor: Tensor, found: Range) -> None:
        ranges[tensor] = found.within(known.get(tensor, ANY))

    for op in ops:
        floats = [tensor for tensor in op.inputs if tensor.dtype == FLOAT]
        for tensor in floats:
            if tensor not in ranges:  # A constant, or an input, which the host checks.
                data = tensor.data
                found = FLOAT16 if data is None else Range(data.min().item(), data.max().item())
                note(tensor, found)
            if op.type not in _TOLERANT and ranges[tensor].magnitude > FLOAT16_MAX:
                yield tensor, ranges[tensor]
                ranges[tensor] = ranges[tensor].within(_CHECKED)
        for tensor in op.outputs:
            if tensor.dtype == FLOAT:
                note(tensor, result_range(op, [ranges[given] for given in floats]))


def _peaks(net: Net, tensor: Tensor, reach: Range) -> Iterator[Operand]:
    """How far the tensor goes on each side on which it could overflow."""
    x = Operand.of(tensor)
    if reach.high > FLOAT16_MAX:
        yield Operand.of(net.extreme("ReduceMax", x), ())
    if reach.low < -FLOAT16_MAX:
        yield a.elementwise(net, "Neg", Operand.of(net.extreme("ReduceMin", x), ()))
