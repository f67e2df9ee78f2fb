"""The tensors of a training run, which stay on one device and are written in place."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import onnx

from ortcore import OrtValue
from ortcore.frontend import HOST, Array, Device, Misuse
from ortcore_training.checkpoints import Checkpoint, aligned_zeros
from ortcore_training.models.layout import Artifact


class Tensors:
    """Gradients go by their parameters' names."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.entries = checkpoint.parameters
        self.device, self._is_placed = HOST, False
        self.weights, self.moments, self.gradients = (
            {name: OrtValue.ortvalue_from_numpy(array) for name, array in arrays.items()}
            for arrays in (checkpoint.weights, checkpoint.moments, checkpoint.gradients)
        )
        # Whether the next training call adds to the gradients, and whether no step has used them.
        self.accumulates = self.is_step_due = bool(self.gradients)

    def prepare(self, device: Device, trainable: Iterable[str]) -> None:
        """For a new module, which starts its gradients afresh unless they await a step."""
        if device != self.device:
            self._move_to(device)
        for name in trainable:
            if name not in self.gradients:
                self.gradients[name] = self.zeros_like(name)
        self.accumulates &= self.is_step_due
        self._is_placed = True

    def _move_to(self, device: Device) -> None:
        if self._is_placed:
            raise Misuse(
                f"This state is in use on {self.device}. Load the checkpoint again for {device}."
            )
        # The models have their own copies of constants.
        fixed = {name for name, entry in self.entries.items() if entry.is_constant}
        for values in (self.weights, self.moments, self.gradients):
            for name in values.keys() - fixed:
                values[name] = OrtValue.ortvalue_from_numpy(values[name].numpy(), *device)
        self.device = device

    def zeros_like(self, name: str) -> OrtValue:
        zeros = aligned_zeros(self.entries[name].shape, self.entries[name].dtype)
        return OrtValue.ortvalue_from_numpy(zeros, *self.device)

    def weight(self, name: str) -> OrtValue:
        if name not in self.weights:
            raise Misuse(
                f"Parameter {name!r} has no values, since its checkpoint is nominal. Give them "
                "with Module.copy_buffer_to_parameters(buffer, trainable_only=False)."
            )
        return self.weights[name]

    def fed(self, names: Iterable[str]) -> dict[str, OrtValue]:
        """Those of these parameters that the models take as inputs."""
        return {name: self.weight(name) for name in names if not self.entries[name].is_constant}

    def assign(self, arrays: Mapping[str, Any]) -> None:
        """Changes all of these parameters, or none."""
        checked = {name: self._checked(name, array) for name, array in arrays.items()}
        for name, array in checked.items():
            if name not in self.weights:
                self.weights[name] = self.zeros_like(name)
            self.weights[name].update_inplace(array)

    def _checked(self, name: str, given: Any) -> Array:
        array, entry = np.asarray(given), self.entries[name]
        if (array.shape, array.dtype.name) != (entry.shape, entry.dtype):
            raise Misuse(
                f"Parameter {name!r} has shape {list(entry.shape)} and type {entry.dtype}, not "
                f"{list(array.shape)} and {array.dtype}."
            )
        is_fixed = entry.is_constant and name in self.weights
        if is_fixed and not np.array_equal(array, self.weights[name].numpy()):
            raise Misuse(
                f"Parameter {name!r} is compiled into the models, as shapes, scalars and quantized "
                "weights are. Change it in the model, and generate the artifacts again."
            )
        return array

    def check_fit(self, artifact: Artifact) -> None:
        layout = artifact.layout
        for name in layout.parameters:
            if problem := self._misfit(name, name in layout.trainable, artifact.ports.get(name)):
                raise Misuse(
                    f"The checkpoint does not belong to {artifact.path!r}: parameter {name!r} "
                    f"{problem}. Use the files of one call of generate_artifacts."
                )

    def _misfit(self, name: str, is_trainable: bool, port: onnx.ValueInfoProto | None) -> str:
        if (entry := self.entries.get(name)) is None:
            return "is missing from it"
        if entry.requires_grad != is_trainable or entry.is_constant != (port is None):
            return "is frozen or constant in only one of them"
        if port is None:
            return ""
        tensor = port.type.tensor_type
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        wanted = tuple(size.dim_value for size in tensor.shape.dim), dtype.name
        return "" if entry[:2] == wanted else f"has shape and type {entry[:2]}, not {wanted}"
