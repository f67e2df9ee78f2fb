"""The conditions under which a network's answer is right, and how each is checked in a run.

OpenVINO computes integers in 32 bits or in float, accepts any index, and loses NaN in some
kernels. Where a condition cannot be proved while building, it is checked on the host if it
concerns an input, and otherwise by nodes whose verdicts come back as one more output.
"""

import copy
import enum
from dataclasses import dataclass, field
from typing import Any

from ortcore_openvino.network.choices import Choices
from ortcore_openvino.network.magnitudes import MODERATE
from ortcore_openvino.network.shapes import concat, reshape
from ortcore_openvino.network.tensor import Bounds, Tensor, Unsupported, op

# In place of a limit's reason: values beyond the limit mean the same as the limit.
CLAMP = "clamp"


class Remedy(enum.StrEnum):
    # Later providers run the call.
    DECLINE = "decline"
    # The network that takes care over NaN and infinities runs it.
    CARE = "care"
    # An If went the other way, so the network for that branch runs it.
    BRANCH = "branch"


@dataclass
class Conditions:
    """What to check in each run. Plain data, which is cached with the compiled model."""

    # Position, least value, greatest value and reason, for integer inputs.
    limits: list[tuple[int, int, int, str]] = field(default_factory=list)
    # Positions of the inputs that must be finite, and below `HUGE`.
    finite: list[int] = field(default_factory=list)
    # A remedy and a reason for each entry of the last output, if there are any.
    alarms: list[tuple[str, str]] = field(default_factory=list)


class Checks:
    """The state that all tensors of one network share."""

    def __init__(self, choices: Choices) -> None:
        self.choices = choices
        # Memory that the model shares without holding it.
        self.keep_alive: list[Any] = []
        # The ONNX node being lowered, as messages name it, and the OpenVINO nodes made for it.
        self.subject = ""
        self.nodes: list[Any] = []
        self.narrow_type: str | None = None
        # What the network asks of OpenVINO's CPU device.
        self.properties: dict[str, Any] = {}
        # A lowering would have chosen a faster kernel, had it known a size.
        self.wants_shapes = False
        self._limits: dict[int, tuple[int, int, str]] = {}
        self._watched: set[Tensor | int] = set()
        self._finite: list[int] = []
        self._alarms: list[tuple[Tensor, Remedy, str]] = []

    def forbid(
        self, bad: Tensor, fault: str, remedy: Remedy = Remedy.DECLINE, *, subject: str = ""
    ) -> None:
        """Raise an alarm in runs where any element of `bad` is true."""
        if any(size != 1 for size in bad.dims):
            bad = op("ReduceLogicalOr", bad, range(bad.rank), keep_dims=False)
        self._alarms.append((reshape(bad, [1]), remedy, f"{subject or self.subject}: {fault}"))

    def require(self, x: Tensor, bounds: Bounds, fault: str) -> None:
        """Make sure that the integers in `x` are within `bounds`."""
        (low, high), (least, greatest) = bounds, x.bounds
        if low <= least and greatest <= high:
            return
        if x.data is not None:
            raise Unsupported(fault)
        if x.source is not None:
            self.limit_input(x.source, bounds, f"{self.subject}: {fault}")
        elif least < low and high < greatest:
            self.forbid((x < low) | (x > high), fault)
        else:
            self.forbid(x < low if least < low else x > high, fault)
        x.bounds = max(low, least), min(high, greatest)

    def limit_input(self, position: int, bounds: Bounds, reason: str) -> None:
        low, high, _ = self._limits.get(position, (*bounds, ""))
        if position not in self._limits or bounds[0] > low or bounds[1] < high:
            self._limits[position] = max(low, bounds[0]), min(high, bounds[1]), reason

    def is_finite(self, x: Tensor) -> bool:
        """Whether a lowering may take `x` to be finite. If so, runs will check that."""
        if not x.is_float:
            return True
        if x.special or (self.choices.careful and x.data is None):
            return False
        for suspect in sorted(x.suspects - self._watched, key=_creation_order):
            self._watched.add(suspect)
            if isinstance(suspect, int):
                self._finite.append(suspect)
            else:
                total = op("ReduceL1", suspect, range(suspect.rank), keep_dims=False)
                self.forbid(~(total < MODERATE), "a value is not finite", Remedy.CARE)
        return True

    def verdicts(self) -> Tensor | None:
        return concat([bad for bad, _, _ in self._alarms], 0) if self._alarms else None

    def conditions(self) -> Conditions:
        return Conditions(
            [(position, *limit) for position, limit in self._limits.items()],
            self._finite,
            [(str(remedy), reason) for _, remedy, reason in self._alarms],
        )


def _creation_order(x: Tensor | int) -> int:
    return -1 - x if isinstance(x, int) else x.port.get_node().get_instance_id()


def risky(x: Tensor) -> Tensor:
    """Note that `x` is normally moderate, whatever its operands are, and must itself be checked."""
    if x.data is None and x.is_float:
        x.special, x.suspects, x.peak = False, frozenset({x}), min(x.peak, MODERATE)
    return x


def bounded(result: Tensor, peak: float, *operands: Tensor) -> Tensor:
    """Note that `result` is within `peak` wherever the operands are finite, as after Softmax."""
    if any(x.special for x in operands):
        return risky(result)
    result.special, result.peak = False, peak
    result.suspects = frozenset().union(*[x.suspects for x in operands])
    return result


def moderate(x: Tensor) -> Tensor:
    """`x`, to be checked itself if its bound is too loose to square."""
    return risky(copy.copy(x)) if not x.special and x.data is None and x.peak > MODERATE else x
