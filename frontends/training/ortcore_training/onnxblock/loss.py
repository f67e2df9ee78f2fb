"""Losses. Each gives the model an input for its target, unless a value has that name already."""

from typing import Any

import numpy as np
import onnx
import onnx.version_converter

from ortcore.frontend import Misuse
from ortcore_training.models.editing import Nodes, described, value_names
from ortcore_training.onnxblock.blocks import Block, InputLike

_REDUCTIONS = {"mean": "ReduceMean", "sum": "ReduceSum", "none": "Identity"}
_CROSS_ENTROPY_SINCE = 12


class _Loss(Block):
    def __init__(self, reduction: str = "mean") -> None:
        if reduction not in _REDUCTIONS:
            raise Misuse(f"reduction must be one of {list(_REDUCTIONS)}, not {reduction!r}.")
        self._reduction = reduction


class _ElementwiseLoss(_Loss):
    def build(self, loss_input_name: str, target_name: str = "target") -> str:
        if target_name not in value_names(self.base.graph):
            target_name = InputLike(loss_input_name)(target_name)
        add = Nodes(self.base)
        terms = self._terms(add, loss_input_name, target_name)
        settings: dict[str, Any] = {} if self._reduction == "none" else {"keepdims": 0}
        return add(_REDUCTIONS[self._reduction], terms, output=add.name("loss"), **settings)

    def _terms(self, add: Nodes, x: str, target: str) -> str:
        raise NotImplementedError


class MSELoss(_ElementwiseLoss):
    def _terms(self, add: Nodes, x: str, target: str) -> str:
        error = add("Sub", x, target)
        return add("Mul", error, error)


class L1Loss(_ElementwiseLoss):
    def _terms(self, add: Nodes, x: str, target: str) -> str:
        return add("Abs", add("Sub", x, target))


class BCEWithLogitsLoss(_ElementwiseLoss):
    """`weight` scales each term, and `pos_weight` those of positive targets. Both broadcast."""

    def __init__(self, weight: Any = None, reduction: str = "mean", pos_weight: Any = None) -> None:
        super().__init__(reduction)
        self._weight, self._pos_weight = weight, pos_weight

    def _terms(self, add: Nodes, x: str, target: str) -> str:
        # Softplus(x) is -log(1 - sigmoid(x)), and stays finite where the sigmoid rounds to 1.
        positive = add("Mul", add("Softplus", add("Neg", x)), target)
        if self._pos_weight is not None:
            positive = add("Mul", positive, _like(self.base, x, self._pos_weight))
        negative = add("Mul", add("Softplus", x), add("Sub", _like(self.base, x, 1), target))
        terms = add("Add", positive, negative)
        return (
            terms if self._weight is None else add("Mul", terms, _like(self.base, x, self._weight))
        )


class CrossEntropyLoss(_Loss):
    """Of scores, and of int64 labels that lack their axis of classes.

    Args:
        weight: one for each class.
        ignore_index: a label that does not count. By default, -1.
        axis: that of the classes, 1 or -1. By default the last, unless the model has its labels
            already, that axis's size is free, or all axes after the batch are of one size.
    """

    def __init__(
        self,
        weight: Any = None,
        reduction: str = "mean",
        ignore_index: int | None = None,
        *,
        axis: int | None = None,
    ) -> None:
        super().__init__(reduction)
        if axis not in (None, 1, -1):
            raise Misuse(f"The axis of the classes must be 1 or -1, not {axis!r}.")
        self._weight, self._axis = weight, axis
        self._ignore_index = -1 if ignore_index is None else ignore_index

    def build(self, scores_input_name: str, labels_name: str = "labels") -> str:
        _raise_opset(self.base, _CROSS_ENTROPY_SINCE)
        scores, has_labels = scores_input_name, labels_name in value_names(self.base.graph)
        (port,) = described(self.base, [scores])
        sizes = port.type.tensor_type.shape.dim
        is_last = len(sizes) > 2 and self._is_last([size.dim_value for size in sizes], has_labels)
        if not has_labels:
            port.name, port.type.tensor_type.elem_type = labels_name, onnx.TensorProto.INT64
            if sizes:
                del sizes[-1 if is_last or len(sizes) == 1 else 1]
            self.base.graph.input.append(port)
        weights = [] if self._weight is None else [_like(self.base, scores, self._weight)]
        add, labels = Nodes(self.base), labels_name
        if is_last:
            scores, labels = (
                add("Flatten", scores, axis=-1),
                add("Reshape", labels, np.array([-1], np.int64)),
            )
        loss = add(
            "SoftmaxCrossEntropyLoss",
            *(scores, labels, *weights),
            output=add.name("loss"),
            reduction=self._reduction,
            ignore_index=self._ignore_index,
        )
        is_flat = is_last and self._reduction == "none"
        return add("Reshape", loss, add("Shape", labels_name)) if is_flat else loss

    def _is_last(self, sizes: list[int], has_labels: bool) -> bool:
        """A free size is 0. Where ONNX Runtime can run the loss, it takes axis 1."""
        if self._axis is not None:
            return self._axis == -1
        return not has_labels and sizes[-1] > 0 and len(set(sizes[1:])) > 1


def _like(model: onnx.ModelProto, name: str, numbers: Any) -> Any:
    """The numbers in the type of that value."""
    kind = described(model, [name])[0].type.tensor_type.elem_type or onnx.TensorProto.FLOAT
    return np.asarray(numbers, onnx.helper.tensor_dtype_to_np_dtype(kind))


def _raise_opset(model: onnx.ModelProto, least: int) -> None:
    if any(o.domain in ("", "ai.onnx") and o.version < least for o in model.opset_import):
        model.CopyFrom(onnx.version_converter.convert_version(model, least))
