"""The conditions under which a compiled model's answer is right, and how each is checked in a run.

OpenVINO computes integers in 32 bits or in float, accepts any index, and loses NaN in some
kernels. Where a condition cannot be proved while building, it is checked on the host if it
concerns an input, and otherwise by nodes whose verdicts come back as one more output.
"""

import copy
import enum
from dataclasses import dataclass, field

from ortcore.plugin import Unsupported
from ortcore_openvino.building.magnitudes import MODERATE
from ortcore_openvino.building.tensor import Bounds, BuildState, Tensor, op

# In place of a limit's reason: values beyond the limit mean the same as the limit.
CLAMP = "clamp"


class Remedy(enum.StrEnum):
    """What to do with a call that sets off an alarm. Saved models hold these values."""

    # Later providers run the call.
    DECLINE = "decline"
    # The slower model that keeps NaN and infinities runs it.
    KEEP_NAN = "care"
    # An If went the other way, so the model for that branch runs it.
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


def forbid(bad: Tensor, fault: str, remedy: Remedy = Remedy.DECLINE) -> None:
    """Void the runs in which any element of `bad` is true, blaming the node being lowered."""
    add_alarm(bad, f"{bad.state.subject}: {fault}", remedy)


def add_alarm(bad: Tensor, reason: str, remedy: Remedy = Remedy.DECLINE) -> None:
    if any(size != 1 for size in bad.dims):
        bad = op("ReduceLogicalOr", bad, range(bad.rank), keep_dims=False)
    bad.state.alarms.append((op("Reshape", bad, [1], special_zero=False), str(remedy), reason))


def require(x: Tensor, bounds: Bounds, fault: str) -> None:
    """Make sure that the integers in `x` are within `bounds`."""
    (low, high), (least, greatest) = bounds, x.bounds
    if low <= least and greatest <= high:
        return
    if x.data is not None:
        raise Unsupported(fault)
    if x.source is not None:
        limit_input(x.state, x.source, bounds, f"{x.state.subject}: {fault}")
    elif least < low and high < greatest:
        forbid((x < low) | (x > high), fault)
    else:
        forbid(x < low if least < low else x > high, fault)
    x.bounds = max(low, least), min(high, greatest)


def limit_input(state: BuildState, position: int, bounds: Bounds, reason: str) -> None:
    """Have the host check an integer input before each run."""
    low, high, _ = state.limits.get(position, (*bounds, ""))
    if position not in state.limits or bounds[0] > low or bounds[1] < high:
        state.limits[position] = max(low, bounds[0]), min(high, bounds[1]), reason


def assume_finite(x: Tensor) -> bool:
    """Whether a lowering may take `x` to be finite. If so, runs will check that."""
    if not x.is_float:
        return True
    if x.non_finite or (x.state.choices.nan_safe and x.data is None):
        return False
    for suspect in sorted(x.suspects.difference(x.state.watched), key=_creation_order):
        x.state.watched[suspect] = None
        if isinstance(suspect, Tensor):
            total = op("ReduceL1", suspect, range(suspect.rank), keep_dims=False)
            forbid(~(total < MODERATE), "a value is not finite", Remedy.KEEP_NAN)
    return True


def conditions_of(state: BuildState) -> Conditions:
    return Conditions(
        [(position, *limit) for position, limit in state.limits.items()],
        [position for position in state.watched if isinstance(position, int)],
        [(remedy, reason) for _, remedy, reason in state.alarms],
    )


def _creation_order(x: Tensor | int) -> int:
    return -1 - x if isinstance(x, int) else x.port.get_node().get_instance_id()


def unproven(x: Tensor) -> Tensor:
    """Record that the operands of `x` prove nothing about it, so a run must check `x` itself."""
    if x.data is None and x.is_float:
        x.non_finite, x.suspects, x.peak = False, frozenset({x}), min(x.peak, MODERATE)
    return x


def bounded(result: Tensor, peak: float, *operands: Tensor) -> Tensor:
    """Note that `result` is within `peak` wherever the operands are finite, as after Softmax."""
    if any(x.non_finite for x in operands):
        return unproven(result)
    result.non_finite, result.peak = False, peak
    result.suspects = frozenset().union(*[x.suspects for x in operands])
    return result


def moderate(x: Tensor) -> Tensor:
    """`x`, to be checked itself if its bound is too loose to square."""
    is_loose = not x.non_finite and x.data is None and x.peak > MODERATE
    return unproven(copy.copy(x)) if is_loose else x
