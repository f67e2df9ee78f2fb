"""The training loop's objects, as in `onnxruntime.training.api`."""

from ortcore_training.api.cluster import ClusterModule
from ortcore_training.api.module import Module
from ortcore_training.api.optimizer import LinearLRScheduler, Optimizer
from ortcore_training.api.state import CheckpointState

__all__ = ["CheckpointState", "ClusterModule", "LinearLRScheduler", "Module", "Optimizer"]
