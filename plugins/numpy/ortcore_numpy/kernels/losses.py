"""Classification losses."""

from ortcore.plugin import Array, check_choice, check_in_range, check_shape
from ortcore_numpy.arrays import namespace, widened
from ortcore_numpy.kernels.softmax import log_softmax
from ortcore_numpy.sliding import channel_count
from ortcore_numpy.table import register


@register("NegativeLogLikelihoodLoss", since=12)
def negative_log_likelihood_loss(
    x: Array,
    target: Array,
    weight: Array | None = None,
    *,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> Array:
    xp = namespace(x)
    check_choice("reduction", reduction, "none", "sum", "mean")
    count = channel_count(x)
    check_shape("the target", target, len(x), *x.shape[2:])
    counted = xp.ones(target.shape, bool) if ignore_index is None else target != ignore_index
    classes = xp.where(counted, target, 0)
    check_in_range("the target", classes, count)
    chosen = widened(xp.take_along_axis(x, classes[:, None], 1)[:, 0])
    weights = counted.astype(chosen.dtype)
    if weight is not None:
        check_shape("weight", weight, count)
        weights = xp.where(counted, widened(weight)[classes], 0)
    loss = xp.where(counted, -chosen * weights, 0)
    if reduction != "none":
        loss = loss.sum() / (weights.sum() if reduction == "mean" else 1)
    return loss.astype(x.dtype, copy=False)


@register("SoftmaxCrossEntropyLoss", since=12)
def softmax_cross_entropy_loss(
    scores: Array,
    labels: Array,
    weights: Array | None = None,
    *,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> tuple[Array, Array]:
    """The loss and the log probabilities."""
    log_prob = log_softmax(widened(scores), axis=1)
    loss = negative_log_likelihood_loss(
        log_prob, labels, weights, ignore_index=ignore_index, reduction=reduction
    )
    return loss.astype(scores.dtype, copy=False), log_prob.astype(scores.dtype, copy=False)
