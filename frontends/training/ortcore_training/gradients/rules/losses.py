"""Cross-entropy. Its gradient is one softmax and one elementwise pass."""

from ortcore.plugin import Unsupported
from ortcore_training.gradients.definitions.losses import weighed_labels
from ortcore_training.gradients.table import Call, gradient_rule
from ortcore_training.gradients.tensor import Tensor, arange


@gradient_rule("SoftmaxCrossEntropyLoss")
def cross_entropy(
    call: Call,
    dy: Tensor,
    scores: Tensor,
    labels: Tensor,
    weights: Tensor | None = None,
    *,
    reduction: str,
    ignore_index: int | None = None,
) -> Tensor:
    if call.needs(weights):
        raise Unsupported("the gradient of its weights needs its definition")
    dy = dy.widened()
    labels, counted, factors = weighed_labels(labels, weights, ignore_index, dy)
    if reduction == "mean":
        dy = dy / factors.op("ReduceSum", keepdims=0)
    classes = arange(call.graph, scores.size(1)).unsqueeze(*range(1, scores.rank - 1))
    chances = scores.widened().op("Softmax", axis=1)
    errors = labels.unsqueeze(1).equals(classes).where(chances - 1, chances)
    return errors * counted.where(dy * factors).unsqueeze(1)
