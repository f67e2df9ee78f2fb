"""Module: a call computes the loss and, in training mode, the gradients."""

import functools
import math
import os
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np

from ortcore import OrtValue, SessionOptions
from ortcore.frontend import PROCESS, Array, Explanation, Misuse
from ortcore_training.api.sessions import BoundCall, Place
from ortcore_training.api.state import CheckpointState
from ortcore_training.models import derived
from ortcore_training.models.editing import write_model
from ortcore_training.models.layout import Artifact, gradient_name
from ortcore_training.models.noise import noise_feed


class Module:
    """
    Args:
        device: where the tensors stay, such as "cpu" or "cuda:1". By default the first provider's.
        providers: as a session's. By default that of the device.
    """

    def __init__(
        self,
        train_model_uri: str | os.PathLike[str],
        state: CheckpointState,
        eval_model_uri: str | os.PathLike[str] | None = None,
        device: str | None = None,
        session_options: SessionOptions | None = None,
        *,
        providers: Sequence[Any] | None = None,
    ) -> None:
        if not isinstance(state, CheckpointState):
            raise TypeError(f"state must be a CheckpointState, not {type(state).__name__}.")
        self.training = True
        self._state, self._tensors = state, state._tensors
        self._train = Artifact.read(train_model_uri, "training")
        self._eval = None if eval_model_uri is None else Artifact.read(eval_model_uri, "eval")
        self._layout = self._train.layout
        for artifact in filter(None, (self._train, self._eval)):
            self._tensors.check_fit(artifact)
        self._place = Place.of(device, providers, session_options)
        self._tensors.prepare(self._place.device, self._layout.trainable)
        if PROCESS.seed is not None and not state._progress.calls and not state.seed:
            state.seed = PROCESS.seed % 2**64
        self._open()
        self._eval_session = self._eval and self._place.open(self._eval.path)

    def _open(self) -> None:
        self._session = self._place.open(self._train.path)

    def __call__(self, *user_inputs: Any) -> Any:
        """The loss, or a tuple of it and the other outputs: OrtValues if all the inputs are."""
        names = self.input_names()
        if len(user_inputs) != len(names):
            raise Misuse(f"The module takes {len(names)} inputs, {names}, not {len(user_inputs)}.")
        feed = dict(zip(names, user_inputs))
        outputs: list[Any] = self._train_step(feed) if self.training else self._evaluate(feed)
        if not all(isinstance(value, OrtValue) for value in user_inputs):
            outputs = [value.numpy() for value in outputs]
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def _train_step(self, feed: Mapping[str, Any]) -> list[OrtValue]:
        tensors = self._tensors
        outputs = self._differentiate(feed)
        for name, output in self._layout.updates.items():
            tensors.weights[name].update_inplace(outputs[output])
        tensors.accumulates = tensors.is_step_due = True
        self._state._progress.calls += 1
        return [outputs[name] for name in self._layout.outputs]

    def _differentiate(self, feed: Mapping[str, Any]) -> dict[str, OrtValue]:
        """Set the gradients or add to them, and give the other outputs."""
        call = self._into_spares if self._tensors.accumulates else self._into_gradients
        outputs = dict(zip(self._returned, call({**feed, **self._noise(0, 1)})))
        if self._tensors.accumulates:
            self._add_spares({})
        return outputs

    def _noise(self, first_row: int, rows: int) -> dict[str, Array]:
        progress = self._state._progress
        return noise_feed(self._layout.draws, progress.seed, progress.calls, first_row, rows)

    @property
    def _returned(self) -> list[str]:
        return [*self._layout.outputs, *self._layout.updates.values()]

    @property
    def _weights(self) -> dict[str, OrtValue]:
        return self._tensors.fed(self._layout.parameters)

    def _writing_to(self, gradients: Mapping[str, OrtValue]) -> BoundCall:
        buffers = {gradient_name(name): gradients[name] for name in self._layout.trainable}
        return BoundCall(self._session, self._weights, buffers, self._returned)

    @functools.cached_property
    def _into_gradients(self) -> BoundCall:
        return self._writing_to(self._tensors.gradients)

    @functools.cached_property
    def _spares(self) -> dict[str, OrtValue]:
        """A second set of gradients, which only a run that accumulates needs."""
        return {name: self._tensors.zeros_like(name) for name in self._layout.trainable}

    @functools.cached_property
    def _into_spares(self) -> BoundCall:
        return self._writing_to(self._spares)

    @functools.cached_property
    def _add_spares(self) -> BoundCall:
        model = derived.adding_model([self._train.ports[name] for name in self._spares])
        totals = [self._tensors.gradients[name] for name in self._spares]
        inputs = zip((value.name for value in model.graph.input), [*totals, *self._spares.values()])
        buffers = zip((value.name for value in model.graph.output), totals)
        return BoundCall(self._place.open(model), dict(inputs), dict(buffers))

    @functools.cached_property
    def _evaluate(self) -> BoundCall:
        assert self._eval_session
        return BoundCall(self._eval_session, self._weights, {}, self._eval_model().layout.outputs)

    def _eval_model(self) -> Artifact:
        if self._eval is None:
            raise Misuse("This needs the eval model: give Module its path, as eval_model_uri.")
        return self._eval

    def train(self, mode: bool = True) -> Self:
        self.training = mode
        return self

    def eval(self) -> Self:
        return self.train(False)

    def lazy_reset_grad(self) -> None:
        """Make the next training call replace the gradients. Otherwise each adds to them."""
        self._tensors.accumulates = False

    def input_names(self) -> list[str]:
        return list((self._train if self.training else self._eval_model()).layout.inputs)

    def output_names(self) -> list[str]:
        return list((self._train if self.training else self._eval_model()).layout.outputs)

    def explain(self) -> Explanation:
        """Which provider runs each node of the training model, and why."""
        return self._session.explain()

    def _float_sizes(self, trainable_only: bool) -> dict[str, int]:
        names = self._layout.trainable if trainable_only else self._layout.parameters
        entries = {name: self._tensors.entries[name] for name in names}
        return {name: math.prod(e.shape) for name, e in entries.items() if "float" in e.dtype}

    def get_parameters_size(self, trainable_only: bool = True) -> int:
        """The number of elements in the floating-point parameters."""
        return sum(self._float_sizes(trainable_only).values())

    def get_contiguous_parameters(self, trainable_only: bool = False) -> OrtValue:
        """A float32 copy of those, end to end, in the model's order."""
        weights = map(self._tensors.weight, self._float_sizes(trainable_only))
        flat = np.concatenate([weight.numpy().ravel() for weight in weights], dtype=np.float32)
        return OrtValue.ortvalue_from_numpy(flat, *self._place.device)

    def copy_buffer_to_parameters(
        self, buffer: OrtValue | Array, trainable_only: bool = True
    ) -> None:
        flat, sizes = np.asarray(buffer), self._float_sizes(trainable_only)
        if flat.size != sum(sizes.values()) or flat.dtype != np.float32:
            raise Misuse(
                f"With trainable_only={trainable_only}, the buffer must have {sum(sizes.values())} "
                f"elements of float32, not {flat.size} of {flat.dtype}."
            )
        parts = zip(sizes, np.split(flat.ravel(), np.cumsum([*sizes.values()])))
        entries = self._tensors.entries
        self._tensors.assign(
            {n: x.reshape(entries[n].shape).astype(entries[n].dtype, copy=False) for n, x in parts}
        )

    def export_model_for_inferencing(
        self, inference_model_uri: str | os.PathLike[str], graph_output_names: Sequence[str]
    ) -> None:
        """Write the part of the eval model that these values need, with the present weights."""
        if isinstance(graph_output_names, str) or not graph_output_names:
            raise Misuse(f"graph_output_names must list some names, not be {graph_output_names!r}.")
        model = self._eval_model().model()
        weights = {name: weight.numpy() for name, weight in self._weights.items()}
        derived.cut_for_inference(model, graph_output_names, weights)
        write_model(model, inference_model_uri)
