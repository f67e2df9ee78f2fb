"""The attributes and shapes that RNN, GRU and LSTM have in common."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

from ortcore.kit.operands import check_choice, check_positive, check_shape

T = TypeVar("T")
# An activation's name, and its alpha and beta if it has them.
Activation: TypeAlias = tuple[str, tuple[float, ...]]

# With the defaults of alpha and beta.
RECURRENT_ACTIVATIONS: Mapping[str, tuple[float, ...]] = {
    "Relu": (),
    "Tanh": (),
    "Sigmoid": (),
    "Affine": (1.0, 0.0),
    "LeakyRelu": (0.01,),
    "ThresholdedRelu": (1.0,),
    "ScaledTanh": (1.0, 1.0),
    "HardSigmoid": (0.2, 0.5),
    "Elu": (1.0,),
    "Softsign": (),
    "Softplus": (),
}
_SPELLINGS = {name.lower(): name for name in RECURRENT_ACTIVATIONS}
# By the number of gates.
_DEFAULT_ACTIVATIONS = {1: ("Tanh",), 3: ("Sigmoid", "Tanh"), 4: ("Sigmoid", "Tanh", "Tanh")}


@dataclass(frozen=True)
class RecurrentLayer:
    """`gates` is 1 for an RNN, 3 for a GRU and 4 for an LSTM. The rest are attributes."""

    gates: int
    activations: Sequence[str] = ()
    activation_alpha: Sequence[float] = ()
    activation_beta: Sequence[float] = ()
    clip: float | None = None
    direction: str = "forward"
    hidden_size: int | None = None
    layout: int = 0

    def __post_init__(self) -> None:
        check_choice("direction", self.direction, "forward", "reverse", "bidirectional")
        check_choice("layout", self.layout, 0, 1)
        if self.clip is not None:
            check_positive(clip=self.clip)

    @property
    def directions(self) -> int:
        return 2 if self.direction == "bidirectional" else 1

    def in_order(self, first: T, second: T) -> tuple[T, T]:
        """Swaps two leading axes where the layout has the batch first."""
        return (second, first) if self.layout else (first, second)

    def activations_by_direction(self) -> list[list[Activation]]:
        """Only those activations that have an alpha or a beta consume one."""
        defaults = _DEFAULT_ACTIVATIONS[self.gates]
        count, names = len(defaults), self.activations or defaults * self.directions
        # RNN's default names two, whatever the direction.
        if len(names) != count * self.directions and (self.gates, len(names)) != (1, 2):
            raise ValueError(f"activations needs {count * self.directions} names, not {names}")
        supplies = iter(self.activation_alpha), iter(self.activation_beta)

        def bound(name: str) -> Activation:
            name = _SPELLINGS.get(name.lower(), name)
            check_choice("an activation", name, *RECURRENT_ACTIVATIONS)
            return name, tuple(map(next, supplies, RECURRENT_ACTIVATIONS[name]))

        found = list(map(bound, names))
        return [found[at * count : (at + 1) * count] for at in range(self.directions)]

    def checked_sizes(
        self, x: Any, w: Any, r: Any, bias: Any, lengths: Any, initial: Mapping[str, Any]
    ) -> tuple[int, int, int]:
        """The steps, the sequences and the hidden units. The last three operands may have None."""
        check_shape("X", x, "length", "batch", "input_size")
        check_shape("R", r, self.directions, "gates * hidden_size", "hidden_size")
        hidden = r.shape[2] if self.hidden_size is None else self.hidden_size
        (steps, batch), rows = self.in_order(*x.shape[:2]), self.gates * hidden
        check_shape("R", r, self.directions, rows, hidden)
        check_shape("W", w, self.directions, rows, x.shape[2])
        if bias is not None:
            check_shape("B", bias, self.directions, 2 * rows)
        if lengths is not None:
            check_shape("sequence_lens", lengths, batch)
        for name, state in initial.items():
            if state is not None:
                check_shape(name, state, *self.in_order(self.directions, batch), hidden)
        return steps, batch, hidden
