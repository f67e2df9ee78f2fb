"""Classification losses."""

from ortcore_native.kernels.elementwise import Checked
from ortcore_native.language import BOOL, I64, Value, where
from ortcore_native.lowering.program import Program
from ortcore_native.lowering.table import FLOATS, lowers
from ortcore_native.lowering.tensors import Constant, Tensor
from ortcore_native.operators.arithmetic import divide
from ortcore_native.operators.casts import cast
from ortcore_native.operators.gathering import gather, gather_elements
from ortcore_native.operators.reductions import reduced, widened
from ortcore_native.operators.softmax import softmax_along


def _differs(a: Value, b: Value) -> Value:
    return a != b


def _counted(x: Value, is_counted: Value) -> Value:
    return where(is_counted, x, 0)


def _class(label: Value, is_counted: Value) -> Checked:
    return Checked(_counted(label, is_counted), is_counted & (label < 0))


def _loss(log_probability: Value, weight: Value, is_counted: Value) -> Value:
    return _counted(-log_probability * weight, is_counted)


@lowers("NegativeLogLikelihoodLoss", since=12, types=FLOATS)
def negative_log_likelihood(
    p: Program,
    x: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> Tensor:
    if reduction not in ("none", "sum", "mean"):
        raise ValueError(f"its reduction is {reduction!r}")
    if x.rank < 2 or target.rank != x.rank - 1 or (weight is not None and weight.rank != 1):
        raise ValueError("an input has the wrong rank")
    shape = [x.shape[0], *x.shape[2:]]
    for size, wanted in zip(target.shape, shape):
        p.same(size, wanted, "its target does not fit its input")
    labels = cast(p, p.view(p.reshape(target, [shape[0], 1, *shape[1:]])), I64)
    is_counted: Tensor = Constant.of(True)
    if ignore_index is not None:
        is_counted = p.map(_differs, labels, ignore_index, dtype=BOOL)
    classes = p.view(p.map(_class, labels, is_counted, fault="a target is negative"))
    chosen = widened(p, gather_elements(p, x, classes, axis=1))
    weights: Tensor = p.view(Constant.of(1, chosen.dtype)).broadcast_to(chosen.shape)
    if weight is not None:
        p.same(weight.size, x.shape[1], "it does not have a weight for each class")
        weights = cast(p, gather(p, weight, classes), chosen.dtype)
    losses, axes = p.map(_loss, chosen, weights, is_counted), range(x.rank)
    if reduction == "none":
        return p.reshape(cast(p, losses, x.dtype), shape)
    total = reduced(p, losses, axes)
    if reduction == "mean":
        total = p.map(divide, total, reduced(p, p.map(_counted, weights, is_counted), axes))
    return p.reshape(cast(p, total, x.dtype), ())


@lowers("SoftmaxCrossEntropyLoss", since=12, types=FLOATS)
def softmax_cross_entropy(
    p: Program,
    scores: Tensor,
    labels: Tensor,
    weights: Tensor | None = None,
    *,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> tuple[Tensor, Tensor]:
    """The loss and the log probabilities."""
    logs = p.view(softmax_along(p, widened(p, scores), scores.axis(1), is_log=True))
    loss = negative_log_likelihood(
        p, logs, labels, weights, ignore_index=ignore_index, reduction=reduction
    )
    return cast(p, loss, scores.dtype), cast(p, logs, scores.dtype)
