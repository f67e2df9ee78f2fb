"""Outputs that are elementwise in the inputs: computing several in one pass, and in place."""

from collections.abc import Sequence

from ortcore_native.kernels.elementwise import TASK_ELEMENTS, in_turn
from ortcore_native.lowering import sizes
from ortcore_native.lowering.program import Program
from ortcore_native.lowering.slots import all_steps, behind
from ortcore_native.lowering.steps import Launch, Pointwise, Step
from ortcore_native.lowering.tensors import Buffer, View


def _pointwise(step: Step) -> Pointwise | None:
    return step.pointwise if isinstance(step, Launch) else None


def _is_all(view: View) -> bool:
    """Whether its nth element is its buffer's nth."""
    is_whole = view.size * view.dtype.itemsize == view.buffer.size and view.offset == 0
    return is_whole and view.is_packed and view.buffer.axis is None and not view.buffer.either


def _is_number(view: View) -> bool:
    return view.buffer.size in (0, view.dtype.itemsize) and all(
        step == 0 for size, step in zip(view.shape, view.strides) if size != 1
    )


def _aligned(step: Step) -> Pointwise | None:
    """Its work, if each element that it writes depends on no other position of a tensor."""
    work = _pointwise(step)
    fits = work and _is_all(work.target) and all(_is_all(x) or _is_number(x) for x in work.inputs)
    return work if fits else None


def allow_overwriting(p: Program) -> None:
    """Mark the inputs whose very memory each output may be given.

    The call must be past everything that could decline it, and the input past its last reader.
    """
    block = p.block
    checked = max((condition.time for condition in block.checks), default=0)
    last_use = {b: s for s in all_steps(block) for used in s.buffers for b in behind(used)}
    for step in reversed(block.steps):
        if (work := _pointwise(step)) is None or step.time <= checked:
            return
        if work.target.buffer.is_output and _aligned(step):
            # The driver may read an integer, as a size, at any time.
            work.target.buffer.overwrites = tuple(
                position
                for x in work.inputs
                if (position := x.buffer.input) is not None
                and p.inputs[position].dtype.kind not in "iub"
                and last_use[x.buffer] is step
                and x.buffer.size == work.target.buffer.size
                and all(_is_all(y) for y in work.inputs if y.buffer is x.buffer)
            )


def _tensors_of(step: Step) -> set[Buffer]:
    """Those that it walks, if it may share a pass: it writes a large output, and is aligned."""
    work = _aligned(step)
    if work is None or not work.target.buffer.is_output:
        return set()
    if sizes.at_most(work.target.size, TASK_ELEMENTS):
        return set()
    return {x.buffer for x in (work.target, *work.inputs) if not _is_number(x)}


def _runs(steps: Sequence[Step]) -> list[list[Step]]:
    """Neighbours that walk a tensor in common, and so are of one size."""
    runs: list[list[Step]] = []
    walked = set[Buffer]()
    for step in steps:
        tensors = _tensors_of(step)
        if walked.isdisjoint(tensors):
            runs.append([])
            walked = set()
        runs[-1].append(step)
        walked |= tensors
    return runs


def share_passes(p: Program) -> None:
    """Take each piece through all the kernels of a run while it is in the cache."""
    runs, p.block.steps = _runs(p.block.steps), []
    for run in runs:
        if len(run) == 1:
            p.block.steps += run
            continue
        launches = [step for step in run if isinstance(step, Launch)]
        calls = [step.pointwise.call for step in launches if step.pointwise]
        last = launches[-1]
        joint = p.launch(in_turn, calls, tasks=last.tasks, work=sum(step.work for step in launches))
        joint.time, joint.node = last.time, last.node
        p.fused["elementwise outputs that share a pass over memory"] += len(run)
