"""Operators written in the algebra of variables, which gives their derivatives."""

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ortcore.plugin import Array, checked_axes, integers
from ortcore_numpy.kernels.gradient.variables import Operand, Variable
from ortcore_numpy.kernels.pooling import max_pool
from ortcore_numpy.sliding import Ints, slide


class Call(NamedTuple):
    """One run of a node, whose kernel has accepted the inputs and given `results`."""

    inputs: Sequence[Any]
    attributes: Mapping[str, Any]
    version: int
    kernel: Callable[..., Sequence[Array]]
    results: Sequence[Array]


# Gives the outputs, in any shape of the right size.
Rule: TypeAlias = Callable[..., Variable | Sequence[Variable]]

# Each function's slope, from its input and its result.
_SLOPES: Mapping[str, Callable[[Variable, Variable], Operand]] = {
    "Abs": lambda x, y: np.sign(x.value),
    "Cast": lambda x, y: 1.0,
    "Erf": lambda x, y: (-x * x).exp() * (2 / math.sqrt(math.pi)),
    "Exp": lambda x, y: y,
    "Identity": lambda x, y: 1.0,
    "Log": lambda x, y: x**-1.0,
    "Neg": lambda x, y: -1.0,
    "Reciprocal": lambda x, y: -y * y,
    "Relu": lambda x, y: x.value > 0,
    "Sigmoid": lambda x, y: y - y * y,
    "Softplus": lambda x, y: (x - y).exp(),
    "Sqrt": lambda x, y: y**-1.0 * 0.5,
    "Tanh": lambda x, y: -y * y + 1.0,
}


def _elementwise(slope: Callable[[Variable, Variable], Operand]) -> Rule:
    def rule(call: Call, x: Variable) -> Variable:
        y: Variable = Variable(call.results[0], (x, lambda g: g * slope(x, y)))
        return y

    return rule


def _sine(x: Variable, quarter_turns: int) -> Variable:
    value = np.sin(x.value + quarter_turns * np.pi / 2)
    return Variable(value, (x, lambda g: g * _sine(x, quarter_turns + 1)))


def _folding(combine: Callable[[Variable, Variable], Variable]) -> Rule:
    return lambda call, *inputs: functools.reduce(combine, inputs)


def _moving(*data: int) -> Rule:
    """For an operator that copies elements of the inputs at `data`, or else of all its inputs.

    Running it on the elements' numbers shows where each one goes.
    """

    def rule(call: Call, *inputs: Variable | None) -> list[Variable]:
        moved = {i: x for i, x in enumerate(inputs) if x is not None and (not data or i in data)}
        starts = np.cumsum([1, *(x.value.size for x in moved.values())])
        numbered = list(call.inputs)
        for (i, x), start in zip(moved.items(), starts):
            numbered[i] = x.positions() + float(start)
        outputs = []
        for numbers in call.kernel(*numbered):
            y = Variable(np.zeros(numbers.shape))
            for x, start, stop in zip(moved.values(), starts, starts[1:]):
                own = (numbers >= start) & (numbers < stop)
                y = y + x.take(np.where(own, numbers - start, -1).astype(np.intp))
            outputs.append(y)
        return outputs

    return rule


def _selecting(call: Call, *inputs: Variable | None) -> Variable:
    """For an operator whose every result is one of its inputs: the first that equals it."""
    (result,) = call.results
    y, unclaimed = Variable(0.0), np.ones(result.shape, bool)
    for x in filter(None, inputs):
        chosen = unclaimed & (x.value == result)
        y, unclaimed = y + x.take(np.where(chosen, x.positions(), -1)), unclaimed & ~chosen
    return y + np.where(unclaimed, result, 0)


def _matmul(call: Call, a: Variable, b: Variable) -> Variable:
    rows = a.reshape(1, *a.shape) if len(a.shape) == 1 else a
    return rows @ (b.reshape(*b.shape, 1) if len(b.shape) == 1 else b)


def _gemm(call: Call, a: Variable, b: Variable, c: Variable | None = None) -> Variable:
    given = call.attributes
    a = a.transposed() if given["transA"] and len(a.shape) > 1 else a
    y = _matmul(call, a, b.transposed() if given["transB"] else b) * given["alpha"]
    return y if c is None or not given["beta"] else y + c * given["beta"]


def _reduce_sum(call: Call, x: Variable, axes: Variable | None = None) -> Variable:
    listed = call.attributes.get("axes", ()) if axes is None else integers(axes.value)
    if not listed and call.attributes.get("noop_with_empty_axes"):
        return x
    return x.sum(checked_axes(listed or range(len(x.shape)), len(x.shape)))


def _reduce_mean(call: Call, x: Variable, axes: Variable | None = None) -> Variable:
    total = _reduce_sum(call, x, axes)
    return total * (total.value.size / max(x.value.size, 1))


def _normalized_logs(x: Variable, axes: Sequence[int]) -> Variable:
    shifted = x - x.value.max(tuple(axes), keepdims=True, initial=-np.inf)
    return shifted - shifted.exp().sum(axes).log()


def _log_softmax(call: Call, x: Variable) -> Variable:
    axis = call.attributes["axis"] % len(x.shape)
    return _normalized_logs(x, [axis] if call.version >= 13 else range(axis, len(x.shape)))


def _likelihood_loss(
    call: Call, x: Variable, target: Variable, weight: Variable | None = None
) -> Variable:
    counted = np.asarray(target.value != call.attributes.get("ignore_index"))
    classes = np.where(counted, target.value, 0)
    chosen = np.take_along_axis(x.positions(), classes[:, None], 1)[:, 0]
    weights = (weight or Variable(np.ones(x.shape[1]))).take(np.where(counted, classes, -1))
    loss = -x.take(np.where(counted, chosen, -1)) * weights
    if call.attributes["reduction"] == "none":
        return loss
    return loss.sum_to(()) / (weights.sum_to(()) if call.attributes["reduction"] == "mean" else 1.0)


def _cross_entropy(call: Call, scores: Variable, *others: Any) -> tuple[Variable, Variable]:
    log_prob = _normalized_logs(scores, [1])
    return _likelihood_loss(call, log_prob, *others), log_prob


def _patches(call: Call, x: Variable, kernel: Ints) -> Variable:
    """[N, C, taps, points]."""
    names = call.attributes.keys() & {"strides", "dilations", "pads", "auto_pad", "ceil_mode"}
    window = slide(x.shape[2:], kernel, **{name: call.attributes[name] for name in names})
    positions = window.patches(window.padded(x.positions(), -1))
    return x.take(positions.reshape(*x.shape[:2], math.prod(kernel), math.prod(window.output)))


def _conv(call: Call, x: Variable, w: Variable, b: Variable | None = None) -> Variable:
    group, count, depth = call.attributes["group"], w.shape[0], math.prod(w.shape[1:])
    patches = _patches(call, x, w.shape[2:])
    columns = patches.reshape(x.shape[0], group, depth, patches.shape[3])
    y = w.reshape(group, count // group, depth) @ columns
    return y if b is None else y + b.reshape(group, count // group, 1)


def _average_pool(call: Call, x: Variable) -> Variable:
    ones = Variable(np.ones(x.shape))
    sums, counts = (_patches(call, v, call.attributes["kernel_shape"]).sum([2]) for v in (x, ones))
    # The pool of ones shows what each window is divided by.
    return sums * (call.kernel(ones.value)[0].reshape(sums.shape) / np.maximum(counts.value, 1))


def _max_pool(call: Call, x: Variable) -> Variable:
    return x.take(max_pool(x.value, **{**call.attributes, "storage_order": 0}, n_outputs=2)[1])


def _global_average_pool(call: Call, x: Variable) -> Variable:
    return x.sum(range(2, len(x.shape))) / math.prod(x.shape[2:])


def _layer_normalization(
    call: Call, x: Variable, scale: Variable, bias: Variable | None = None
) -> tuple[Variable, ...]:
    axes = range(call.attributes["axis"] % len(x.shape), len(x.shape))
    count = float(math.prod(x.shape[axis] for axis in axes))
    mean = x.sum(axes) / count
    inverse = (((x - mean) ** 2.0).sum(axes) / count + call.attributes["epsilon"]) ** -0.5
    return (x - mean) * inverse * scale + (bias or 0.0), mean, inverse


RULES: Mapping[str, Rule] = {
    **{name: _elementwise(slope) for name, slope in _SLOPES.items()},
    **dict.fromkeys(("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose"), _moving(0)),
    **dict.fromkeys(("Expand", "Tile", "Slice", "Split", "Trilu"), _moving(0)),
    **dict.fromkeys(("Gather", "GatherElements", "GatherND"), _moving(0)),
    **dict.fromkeys(("Add", "Sum"), _folding(operator.add)),
    **dict.fromkeys(("Clip", "Max", "Min"), _selecting),
    "AveragePool": _average_pool,
    "Concat": _moving(),
    "Conv": _conv,
    "Cos": lambda call, x: _sine(x, 1),
    "Div": _folding(operator.truediv),
    "Gemm": _gemm,
    "GlobalAveragePool": _global_average_pool,
    "LayerNormalization": _layer_normalization,
    "LeakyRelu": lambda call, x: x * np.where(x.value < 0, call.attributes["alpha"], 1),
    "LogSoftmax": _log_softmax,
    "MatMul": _matmul,
    "MaxPool": _max_pool,
    "Mul": _folding(operator.mul),
    "NegativeLogLikelihoodLoss": _likelihood_loss,
    "Pow": _folding(operator.pow),
    "ReduceMean": _reduce_mean,
    "ReduceSum": _reduce_sum,
    "Sin": lambda call, x: _sine(x, 0),
    "Softmax": lambda call, x: _log_softmax(call, x).exp(),
    "SoftmaxCrossEntropyLoss": _cross_entropy,
    "Sub": _folding(operator.sub),
    "Where": _moving(1, 2),
}
