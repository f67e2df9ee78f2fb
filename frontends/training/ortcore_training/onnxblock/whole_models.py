"""Blocks whose results become a model's outputs, and checkpoints of their parameters."""

import os
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import onnx

from ortcore.frontend import Misuse
from ortcore_training import checkpoints
from ortcore_training.checkpoints import Checkpoint, Entry
from ortcore_training.models.building import Built, build_models, is_constant
from ortcore_training.models.editing import set_outputs
from ortcore_training.onnxblock.blocks import Block

# The trainable ones, and the frozen ones.
Parameters: TypeAlias = tuple[Sequence[onnx.TensorProto], Sequence[onnx.TensorProto]]

_NOT_BUILT = "The block has no model yet: call it first, within onnxblock.base."


def _listed(names: str | Sequence[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(dict.fromkeys(names))


class ForwardBlock(Block):
    _model: onnx.ModelProto | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        results = super().__call__(*args, **kwargs)
        set_outputs(self.base, _listed(results))
        self._model = self.base
        return results

    def to_model_proto(self) -> onnx.ModelProto:
        if self._model is None:
            raise Misuse(_NOT_BUILT)
        return self._model


class TrainingBlock(Block):
    """The first result of `build` is the loss.

    Args:
        custom_ops: the model's functions from `ortcore.custom_op`.
    """

    def __init__(self, *, custom_ops: Sequence[Callable[..., Any]] = ()) -> None:
        self._custom_ops = custom_ops
        self._requires_grad: dict[str, bool] = {}
        self._built: Built | None = None

    def requires_grad(self, argument_name: str, value: bool = True) -> None:
        """Make an initializer a parameter: a trainable one, or a frozen one."""
        self._requires_grad[argument_name] = value

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        results = super().__call__(*args, **kwargs)
        set_outputs(self.base, _listed(results))
        trainable = {name for name, value in self._requires_grad.items() if value}
        frozen = self._requires_grad.keys() - trainable
        self._built = build_models(self.base, trainable, frozen, self._custom_ops)
        return results

    def parameters(self) -> Parameters:
        return self._results().trainable, self._results().frozen

    def to_model_proto(self) -> tuple[onnx.ModelProto, onnx.ModelProto]:
        """The training model and the eval model."""
        return self._results().training, self._results().evaluation

    def _results(self) -> Built:
        if self._built is None:
            raise Misuse(_NOT_BUILT)
        return self._built


def save_checkpoint(
    parameters: Parameters,
    path_to_checkpoint: str | os.PathLike[str],
    nominal_checkpoint: bool = False,
) -> None:
    """A nominal checkpoint has only names, types and shapes."""
    checkpoint = Checkpoint(parameters={})
    for tensors, requires_grad in zip(parameters, (True, False)):
        for tensor in tensors:
            dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
            if dtype.hasobject:
                raise Misuse(f"{tensor.name!r} holds strings, so it cannot be a parameter.")
            entry = Entry(tuple(tensor.dims), dtype.name, requires_grad, is_constant(tensor))
            checkpoint.parameters[tensor.name] = entry
            if not nominal_checkpoint:
                checkpoint.weights[tensor.name] = onnx.numpy_helper.to_array(tensor)
    checkpoints.save(checkpoint, path_to_checkpoint)


def load_checkpoint_to_model(
    path_to_checkpoint: str | os.PathLike[str], model: onnx.ModelProto
) -> None:
    """Overwrite the model's initializers that the checkpoint has."""
    weights = checkpoints.load(path_to_checkpoint).weights
    if not weights:
        raise Misuse(
            f"The checkpoint {os.fspath(path_to_checkpoint)!r} is nominal: it has no values."
        )
    for tensor in model.graph.initializer:
        if tensor.name in weights:
            tensor.CopyFrom(onnx.numpy_helper.from_array(weights[tensor.name], tensor.name))
