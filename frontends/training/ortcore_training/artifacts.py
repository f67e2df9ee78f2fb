"""From a model to the files that `api` trains with."""

import copy
import enum
import os
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

import onnx

from ortcore.frontend import Misuse, Unsupported, parse
from ortcore_training import onnxblock
from ortcore_training.models.editing import write_model
from ortcore_training.onnxblock.context import editing

__all__ = ["LossType", "OptimType", "generate_artifacts"]


class LossType(enum.Enum):
    MSELoss = 1
    CrossEntropyLoss = 2
    BCEWithLogitsLoss = 3
    L1Loss = 4


class OptimType(enum.Enum):
    AdamW = 1
    SGD = 2


class _WithLoss(onnxblock.TrainingBlock):
    def build(self, loss: onnxblock.Block, inputs: Sequence[str], more: Sequence[str]) -> list[str]:
        results = loss(*inputs)
        return [*([results] if isinstance(results, str) else results), *more]


def generate_artifacts(
    model: onnx.ModelProto | str | os.PathLike[str],
    requires_grad: Collection[str] | None = None,
    frozen_params: Collection[str] | None = None,
    loss: LossType | onnxblock.Block | None = None,
    optimizer: OptimType | onnxblock.Block | None = None,
    artifact_directory: str | bytes | os.PathLike[str] | None = None,
    prefix: str = "",
    ort_format: bool = False,
    custom_op_library: str | bytes | os.PathLike[str] | None = None,
    additional_output_names: Sequence[str] | None = None,
    nominal_checkpoint: bool = False,
    loss_input_names: Sequence[str] | None = None,
    *,
    custom_ops: Sequence[Callable[..., Any]] = (),
) -> None:
    """Write `training_model.onnx`, `eval_model.onnx`, `optimizer_model.onnx` and `checkpoint`.

    Args:
        requires_grad, frozen_params: the initializers that become parameters. Others stay constant.
        loss: with None, the model's first output is the loss.
        optimizer: a block from `onnxblock.optim` takes hyperparameters. None writes no such model.
        artifact_directory, prefix: where the files go, and what their names start with.
        additional_output_names: values that a call returns after the loss.
        nominal_checkpoint: also write `nominal_checkpoint`, which has no values.
        loss_input_names: the values that the loss is given, by default all of the model's outputs.
        custom_ops: the model's functions from `ortcore.custom_op`.
    """
    if ort_format:
        raise Unsupported("ortcore writes ONNX, not ONNX Runtime's .ort files: omit ort_format.")
    if custom_op_library is not None:
        onnxblock.custom_op_library(custom_op_library)
    trainable, frozen = (
        _names("requires_grad", requires_grad),
        _names("frozen_params", frozen_params),
    )
    if both := set(trainable).intersection(frozen):
        raise Misuse(f"{sorted(both)} cannot be in both requires_grad and frozen_params.")
    loss_block, optimizer_block = _loss_block(loss), _optimizer_block(optimizer)

    block = _WithLoss(custom_ops=custom_ops)
    for name in trainable:
        block.requires_grad(name)
    for name in frozen:
        block.requires_grad(name, False)
    with editing(_own_copy(model)) as accessor:
        outputs = [value.name for value in accessor.model.graph.output]
        inputs = _names("loss_input_names", loss_input_names) or outputs
        block(loss_block, inputs, _names("additional_output_names", additional_output_names))
    models = dict(zip(("training", "eval"), block.to_model_proto()))
    if optimizer_block:
        with onnxblock.empty_base() as accessor:
            optimizer_block(block.parameters())
        models["optimizer"] = accessor.model

    folder = Path(os.fsdecode(artifact_directory or "."))
    folder.mkdir(parents=True, exist_ok=True)
    for role, built in models.items():
        write_model(built, folder / f"{prefix}{role}_model.onnx")
    onnxblock.save_checkpoint(block.parameters(), folder / f"{prefix}checkpoint")
    if nominal_checkpoint:
        onnxblock.save_checkpoint(block.parameters(), folder / f"{prefix}nominal_checkpoint", True)


def _names(argument: str, names: Collection[str] | None) -> list[str]:
    if isinstance(names, str):
        raise Misuse(f"{argument} must be a list of names, not the string {names!r}.")
    return list(names or ())


def _own_copy(model: onnx.ModelProto | str | os.PathLike[str]) -> onnx.ModelProto:
    if isinstance(model, onnx.ModelProto):
        if any(map(onnx.external_data_helper.uses_external_data, model.graph.initializer)):
            raise Misuse("The model's external data has not been loaded: pass its path instead.")
        return copy.deepcopy(model)
    if not isinstance(model, str | os.PathLike):
        raise Misuse(f"The model must be a path or an onnx.ModelProto, not {type(model).__name__}.")
    parse(model)  # It tells what a file that is no model is.
    return onnx.load(model, "protobuf")


def _loss_block(loss: object) -> onnxblock.Block:
    if loss is None:
        return onnxblock.blocks.PassThrough()
    if isinstance(loss, LossType):
        return getattr(onnxblock.loss, loss.name)()
    if not isinstance(loss, onnxblock.Block):
        raise Misuse(f"The loss must be a LossType or an onnxblock.Block, not {loss!r}.")
    return loss


def _optimizer_block(optimizer: object) -> onnxblock.Block | None:
    if isinstance(optimizer, OptimType):
        return getattr(onnxblock.optim, optimizer.name)()
    if not isinstance(optimizer, onnxblock.Block | None):
        raise TypeError(f"The optimizer must be an OptimType or an onnxblock.Block: {optimizer!r}.")
    return optimizer
