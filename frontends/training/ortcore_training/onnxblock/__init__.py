"""Building losses and optimizers from blocks, as `onnxruntime.training.onnxblock` does."""

from ortcore_training.onnxblock import blocks, loss, optim
from ortcore_training.onnxblock.blocks import Block
from ortcore_training.onnxblock.context import base, custom_op_library, empty_base
from ortcore_training.onnxblock.whole_models import (
    ForwardBlock,
    TrainingBlock,
    load_checkpoint_to_model,
    save_checkpoint,
)

__all__ = [
    "Block", "ForwardBlock", "TrainingBlock", "base", "blocks", "custom_op_library", "empty_base",
    "load_checkpoint_to_model", "loss", "optim", "save_checkpoint",
]  # fmt: skip
