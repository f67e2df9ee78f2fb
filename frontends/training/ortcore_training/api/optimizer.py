"""Optimizer, and the schedule of its learning rate."""

import functools
import math
import os

import numpy as np

from ortcore.frontend import Misuse
from ortcore_training.api.module import Module
from ortcore_training.api.sessions import BoundCall
from ortcore_training.models.layout import LEARNING_RATE, STEP, Artifact, gradient_name


class Optimizer:
    """Runs where the module does. Its moments, steps and learning rate are the state's."""

    def __init__(self, optimizer_uri: str | os.PathLike[str], module: Module) -> None:
        artifact = Artifact.read(optimizer_uri, "optimizer")
        self._layout, self._tensors = artifact.layout, module._tensors
        self._progress = module._state._progress
        self._tensors.check_fit(artifact)
        moments = self._tensors.moments
        if moments and moments.keys() != self._layout.moments.keys():
            raise Misuse(
                f"The state has the moments of another optimizer than {artifact.path!r}. To change "
                "optimizers, save the checkpoint without include_optimizer_state, and load it."
            )
        self._session = module._place.open(artifact.path)
        for name, parameter in self._layout.moments.items():
            if name not in moments:
                moments[name] = self._tensors.zeros_like(parameter)

    @functools.cached_property
    def _update(self) -> BoundCall:
        tensors, trainable = self._tensors, self._layout.trainable
        changed = tensors.fed(trainable) | tensors.moments
        gradients = {gradient_name(name): tensors.gradients[name] for name in trainable}
        buffers = {output: changed[name] for name, output in self._layout.updates.items()}
        return BoundCall(self._session, changed | gradients, buffers)

    def step(self) -> None:
        progress = self._progress
        rate = np.array(progress.learning_rate, np.float32)
        self._update({LEARNING_RATE: rate, STEP: np.array(progress.steps + 1, np.int64)})
        progress.steps += 1
        self._tensors.is_step_due = False

    def set_learning_rate(self, learning_rate: float) -> None:
        if not math.isfinite(learning_rate):
            raise Misuse(f"The learning rate must be a finite number, not {learning_rate!r}.")
        self._progress.learning_rate = float(learning_rate)

    def get_learning_rate(self) -> float:
        """As the float32 that a step uses."""
        return float(np.float32(self._progress.learning_rate))


class LinearLRScheduler:
    """The rate rises from 0 to `initial_lr` during the warm-up, and is 0 again at the last step.

    It follows the number of steps that the optimizer has taken, so it has no state to save.
    """

    def __init__(
        self, optimizer: Optimizer, warmup_step_count: int, total_step_count: int, initial_lr: float
    ) -> None:
        if min(warmup_step_count, total_step_count) < 0:
            raise Misuse("warmup_step_count and total_step_count cannot be negative.")
        self._optimizer, self._peak = optimizer, initial_lr
        self._warmup, self._total = warmup_step_count, total_step_count
        self.step()

    def step(self) -> None:
        steps = self._optimizer._progress.steps
        if steps < self._warmup:
            share = steps / self._warmup
        else:
            share = max(self._total - steps, 0) / max(self._total - self._warmup, 1)
        self._optimizer.set_learning_rate(self._peak * share)
