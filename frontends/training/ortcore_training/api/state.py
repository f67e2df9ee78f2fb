"""CheckpointState: the parameters, the optimizer's state and the user's properties."""

import numbers
import operator
import os
from collections.abc import Iterator, Mapping
from typing import Any, Self, TypeAlias

from ortcore import OrtValue
from ortcore.frontend import Array, Misuse
from ortcore_training import checkpoints
from ortcore_training.api.tensors import Tensors
from ortcore_training.checkpoints import Checkpoint, Progress

Property: TypeAlias = int | float | str


class Parameter:
    """On the CPU, `data` and `grad` are views, which later steps change. On a device, copies."""

    def __init__(self, name: str, tensors: Tensors) -> None:
        self.name, self._tensors = name, tensors

    @property
    def data(self) -> Array:
        array = self._tensors.weight(self.name).numpy()
        array.flags.writeable = not self._tensors.entries[self.name].is_constant
        return array

    @data.setter
    def data(self, value: Array) -> None:
        self._tensors.assign({self.name: value})

    @property
    def grad(self) -> Array | None:
        gradient = self._tensors.gradients.get(self.name)
        return None if gradient is None else gradient.numpy()

    @property
    def requires_grad(self) -> bool:
        return self._tensors.entries[self.name].requires_grad

    def __repr__(self) -> str:
        return f"Parameter(name={self.name}, requires_grad={self.requires_grad})"


class Parameters:
    """Indexed by name. Iterating gives (name, parameter) pairs, sorted by name."""

    def __init__(self, tensors: Tensors) -> None:
        self._tensors = tensors

    def __getitem__(self, name: str) -> Parameter:
        if name not in self:
            raise KeyError(f"There is no parameter named {name!r}.")
        return Parameter(name, self._tensors)

    def __setitem__(self, name: str, value: Array) -> None:
        self[name].data = value

    def __contains__(self, name: str) -> bool:
        return name in self._tensors.entries

    def __iter__(self) -> Iterator[tuple[str, Parameter]]:
        return ((name, self[name]) for name in sorted(self._tensors.entries))

    def __len__(self) -> int:
        return len(self._tensors.entries)

    def __repr__(self) -> str:
        return f"Parameters({sorted(self._tensors.entries)})"


class Properties:
    """Numbers and strings that are saved with the state. Iterating gives (name, value) pairs."""

    def __init__(self, values: dict[str, Property]) -> None:
        self._values = values

    def __getitem__(self, name: str) -> Property:
        if name not in self:
            raise KeyError(f"There is no property named {name!r}.")
        return self._values[name]

    def __setitem__(self, name: str, value: Any) -> None:
        if not isinstance(name, str):
            raise TypeError(f"A property's name must be a str, not {name!r}.")
        # Such as a loss, which is an array of no axes.
        value = value.item() if getattr(value, "shape", None) == () else value
        if not isinstance(value, str | numbers.Real):
            raise TypeError(f"A property must be an int, a float or a str, not {value!r}.")
        self._values[name] = value if isinstance(value, str | int) else float(value)

    def __contains__(self, name: str) -> bool:
        return name in self._values

    def __iter__(self) -> Iterator[tuple[str, Property]]:
        return iter(sorted(self._values.items()))

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return f"Properties({self._values})"


class CheckpointState:
    """Made by `load_checkpoint`. It and the objects made from it serve one thread at a time."""

    def __init__(self, state: Checkpoint) -> None:
        if not isinstance(state, Checkpoint):
            raise TypeError("A CheckpointState is made by CheckpointState.load_checkpoint(path).")
        self._tensors = Tensors(state)
        self._progress = state.progress
        self.parameters = Parameters(self._tensors)
        self.properties = Properties(state.properties)

    @property
    def seed(self) -> int:
        """Of Dropout and the other random operators. It is saved with the state."""
        return self._progress.seed

    @seed.setter
    def seed(self, seed: int) -> None:
        if operator.index(seed) < 0:
            raise Misuse(f"The seed cannot be negative, as {seed} is.")
        self._progress.seed = operator.index(seed)

    @classmethod
    def load_checkpoint(cls, checkpoint_uri: str | os.PathLike[str]) -> Self:
        return cls(checkpoints.load(checkpoint_uri))

    @classmethod
    def save_checkpoint(
        cls,
        state: "CheckpointState",
        checkpoint_uri: str | os.PathLike[str],
        include_optimizer_state: bool = False,
    ) -> None:
        """Only with `include_optimizer_state` does a resumed run equal an unbroken one."""
        tensors, progress = state._tensors, state._progress
        checkpoint = Checkpoint(
            parameters=tensors.entries,
            weights=_on_host(tensors.weights),
            properties=dict(state.properties),
            progress=Progress(seed=progress.seed, calls=progress.calls),
        )
        if include_optimizer_state:
            checkpoint.progress, checkpoint.moments = progress, _on_host(tensors.moments)
            if tensors.accumulates and tensors.is_step_due:
                checkpoint.gradients = _on_host(tensors.gradients)
        checkpoints.save(checkpoint, checkpoint_uri)


def _on_host(values: Mapping[str, OrtValue]) -> dict[str, Array]:
    return {name: value.numpy() for name, value in values.items()}
