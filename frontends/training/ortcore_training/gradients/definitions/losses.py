"""The losses over class labels."""

from typing import Any

import onnx_ir as ir

from ortcore_training.gradients.table import Tensors, definition
from ortcore_training.gradients.tensor import Tensor


def weighed_labels(
    labels: Tensor, weights: Tensor | None, ignore_index: int | None, like: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Labels that are safe to look up, whether each counts, and its weight, typed as `like`."""
    labels = labels.cast(ir.DataType.INT64)
    is_ignored = labels < labels if ignore_index is None else labels.equals(ignore_index)
    labels, counted = is_ignored.where(0, labels), is_ignored.op("Not")
    factors = counted.where(weights.op("Gather", labels)) if weights else counted
    return labels, counted, factors.cast_like(like)


@definition("NegativeLogLikelihoodLoss")
def likelihood_loss(
    x: Tensor,
    labels: Tensor,
    weights: Tensor | None = None,
    *,
    reduction: str,
    ignore_index: int | None = None,
) -> Tensor:
    picked = x.widened()
    labels, counted, factors = weighed_labels(labels, weights, ignore_index, picked)
    picked = picked.op("GatherElements", labels.unsqueeze(1), axis=1).squeeze(1)
    losses = counted.where(-picked) * factors
    if reduction != "none":
        losses = losses.op("ReduceSum", keepdims=0)
    if reduction == "mean":
        losses = losses / factors.op("ReduceSum", keepdims=0)
    return losses.cast_like(x)


@definition("SoftmaxCrossEntropyLoss")
def cross_entropy(scores: Tensor, *others: Tensor, **given: Any) -> Tensors:
    logs = scores.op("LogSoftmax", axis=1)
    return likelihood_loss(logs, *others, **given), logs
