"""From a program's steps to the driver's instructions and registers."""

import bisect
import functools
from collections import ChainMap
from collections.abc import Callable, Hashable, Sequence

import numpy as np
import onnx_ir as ir

from ortcore.plugin import Array
from ortcore_native.compiler import Kernel
from ortcore_native.language import DType
from ortcore_native.lowering import sizes
from ortcore_native.lowering.program import Program
from ortcore_native.lowering.sizes import Atom, Dim, Size
from ortcore_native.lowering.slots import all_steps, assign_slots
from ortcore_native.lowering.steps import (
    Access,
    Block,
    Branch,
    Check,
    Launch,
    Nested,
    Output,
    Repeat,
)
from ortcore_native.lowering.tensors import Buffer
from ortcore_native.runtime.image import Continuation, Image, OutputSlot, Site
from ortcore_native.runtime.layout import Header, Op
from ortcore_native.runtime.memory import ALIGNMENT


def assemble(p: Program) -> Image:
    """Its kernels are not compiled yet, and its constants are the functions that pack them."""
    return _Assembler(p).image()


def packed_constants(image: Image) -> dict[int, Array]:
    return {register: pack() for register, pack in image.constants.items()}


class _Assembler:
    def __init__(self, p: Program) -> None:
        self.p = p
        # Position zero is left out, since the driver's result of zero means that it is done.
        self.code: list[int] = [Op.DONE]
        self.registers = [0] * len(Header)
        # Registers that hold one thing throughout, and those computed so far on this path.
        self.fixed: dict[Hashable, int] = {x.atom: at for at, x in p.header_variables.items()}
        self.computed: ChainMap[Hashable, int] = ChainMap()
        self.kernels: dict[int, Kernel] = {}
        self.constants: dict[int, Callable[[], Array]] = {}
        self.dtypes: dict[int, DType] = {}
        self.sites: dict[int, Site] = {}
        self.outputs: dict[int, list[OutputSlot]] = {}
        self.site = Site("", "", "")
        self.slot_of = assign_slots(p.block)
        count = max(self.slot_of.values(), default=-1) + 1
        *self.slots, self.scratch_slot = (self.fresh(2) for _ in range(count + 1))
        self.arguments = 0
        self.first_launch = 0

    def image(self) -> Image:
        for position, given in enumerate(self.p.inputs):
            self.bind(position, given.dtype, given.address, given.shape)
        self.block(self.p.block)
        self.emit(Op.DONE)
        first_yield = min(self.outputs, default=len(self.code))
        has_jumps = any(isinstance(step, Nested) for step in self.p.block.steps)
        return Image(
            np.array(self.code, np.int64),
            np.array(self.registers, np.int64),
            self.kernels,
            self.constants,
            self.dtypes,
            [*self.slots, self.scratch_slot],
            self.arguments,
            [given.dtype for given in self.p.inputs],
            self.sites,
            self.outputs,
            not has_jumps and not 0 < self.first_launch < first_yield,
        )

    def fresh(self, count: int = 1) -> int:
        self.registers += [0] * count
        return len(self.registers) - count

    def emit(self, op: Op, *operands: int, reason: str = "") -> int:
        position = len(self.code)
        self.code += [op, *operands]
        if reason:
            self.sites[position] = self.site._replace(reason=reason)
        return position

    def at(self, node: ir.Node | None) -> None:
        self.site = Site(node.name or "", node.op_type, "") if node else Site("", "", "")

    def own(self, key: Hashable) -> int:
        if key not in self.fixed:
            self.fixed[key] = self.fresh()
        return self.fixed[key]

    def register(self, x: "Dim | Kernel") -> int:
        """The register that holds `x`, with the instructions to compute it if they are needed."""
        if isinstance(x, Kernel):
            self.kernels[self.own(x)] = x
            return self.own(x)
        if not isinstance(x, Size):
            if not -(2**63) <= x < 2**63:
                return self.compute(Op.MULTIPLY, self.register(2**62), self.register(4))
            self.registers[self.own(x)] = x
            return self.own(x)
        if x not in self.computed:
            terms = []
            for atoms, factor in x.terms.items():
                factors = [*map(self.atom, atoms)]
                factors += [self.register(factor)] if factor != 1 or not atoms else []
                terms.append(
                    functools.reduce(functools.partial(self.compute, Op.MULTIPLY), factors)
                )
            self.computed[x] = functools.reduce(functools.partial(self.compute, Op.ADD), terms)
        return self.computed[x]

    def atom(self, atom: Atom) -> int:
        if atom.op is None:
            return self.own(atom)
        if atom.op is Op.MOVE:
            return self.register(atom.operands[0])
        a, b = atom.operands
        second = b if atom.op is Op.LOAD and isinstance(b, int) else self.register(b)
        return self.compute(atom.op, self.register(a), second)

    def compute(self, op: Op, a: int, b: int) -> int:
        if (op, a, b) not in self.computed:
            self.computed[op, a, b] = result = self.fresh()
            self.emit(op, result, a, b, reason="a size overflows")
        return self.computed[op, a, b]

    def bind(
        self, position: int, dtype: DType, address: Size, shape: Sequence[Size | None]
    ) -> None:
        first = self.fresh(1 + len(shape))
        for offset, variable in enumerate([address, *shape]):
            if variable is not None:
                self.fixed[variable.atom] = first + offset
        self.dtypes[register := self.own(("type", dtype.name))] = dtype
        self.emit(Op.BIND, first, position, register, len(shape))

    def block(self, block: Block) -> None:
        # Checks come as early as they can, so that a call is declined before it writes anything.
        times = [step.time for step in block.steps]
        checks: dict[int, list[Check]] = {}
        for check in block.checks.values():
            checks.setdefault(bisect.bisect(times, check.condition.time), []).append(check)
        outputs = _output_groups(block, times)
        for position, step in enumerate([*block.steps, None]):
            for condition, node, reason in checks.get(position, ()):
                self.at(node)
                self.emit(Op.CHECK, self.register(condition), reason=reason)
            if position in outputs:
                self.make_outputs(outputs[position])
            if step is None:
                break
            self.at(step.node)
            if isinstance(step, Branch):
                self.branch(step)
                continue
            if isinstance(step, Repeat):
                self.repeat(step)
                continue
            for buffer in step.buffers:
                self.provide(buffer)
            if isinstance(step, Launch):
                self.launch(step)
            elif isinstance(step, Access):
                self.access(step)

    def provide(self, buffer: Buffer) -> None:
        """Give the buffer its memory, at its first use."""
        address = self.register(buffer.address)
        if buffer.contents and address not in self.constants:
            self.constants[address] = buffer.contents
        if buffer.is_slot and buffer not in self.computed:
            slot, size = self.slots[self.slot_of[buffer]], self.register(buffer.size)
            self.computed[buffer] = address
            self.emit(Op.ALLOCATE, address, slot, size, reason="there is not enough memory")
            if buffer.capacity is not None and buffer.growth:
                self.emit(
                    Op.MOVE, self.register(buffer.capacity), self.register(buffer.growth.length)
                )

    def make_outputs(self, outputs: Sequence[Output]) -> None:
        made = []
        for position, view in outputs:
            values = [self.register(size) for size in view.shape]
            first = self.fresh(view.rank)
            for offset, value in enumerate(values):
                self.emit(Op.MOVE, first + offset, value)
            continues = None
            if (growth := view.buffer.growth) is not None:
                spare = self.p.inputs[growth.input].spare
                assert spare is not None
                appends = self.register(growth.appends)
                continues = Continuation(growth.input, growth.axis, appends, self.register(spare))
            overwrites = (
                (growth.input,) if growth and growth.may_overwrite else view.buffer.overwrites
            )
            registers = slice(first, first + view.rank)
            made.append(OutputSlot(position, view.dtype, registers, continues, overwrites))
        self.outputs[self.emit(Op.YIELD, reason="its output cannot be made")] = made
        for place, (_, view) in enumerate(outputs):
            buffer = view.buffer
            shape = [buffer.capacity if axis == buffer.axis else None for axis in range(view.rank)]
            self.bind(place, view.dtype, buffer.address, shape)

    def launch(self, step: Launch) -> None:
        scratch = size = self.register(0)
        if step.scratch != 0:
            size = self.register(sizes.ceil_div(step.scratch, ALIGNMENT) * ALIGNMENT)
            total, scratch = self.compute(Op.MULTIPLY, size, Header.THREADS), self.fresh()
            reason = "there is not enough memory"
            self.emit(Op.ALLOCATE, scratch, self.scratch_slot, total, reason=reason)
        head = [*map(self.register, (step.kernel, step.tasks, step.work)), scratch, size]
        arguments = [self.register(argument) for argument in step.arguments]
        position = self.emit(
            Op.LAUNCH, *head, len(arguments), *arguments, reason=step.fault or "a kernel failed"
        )
        self.arguments = max(self.arguments, len(arguments))
        self.first_launch = self.first_launch or position

    def access(self, step: Access) -> None:
        address, value, width = (
            self.register(step.address),
            self.register(step.value),
            step.dtype.itemsize,
        )
        if step.op is Op.STORE:
            self.emit(Op.STORE, address, value, width)
        else:
            self.emit(Op.LOAD, value, address, -width if step.dtype.kind == "i" else width)

    def branch(self, step: Branch) -> None:
        condition = self.register(step.condition)
        for block in step.blocks:
            jump = self.emit(Op.JUMP_UNLESS, condition, 0)
            self.computed = self.computed.new_child()
            self.block(block)
            for buffer in step.buffers:
                if buffer.contents:
                    self.provide(buffer)
            for variable, value in block.results:
                self.emit(Op.MOVE, self.register(variable), self.register(value))
            self.computed = self.computed.parents
            self.code[jump + 2] = len(self.code)
            condition = self.compute(Op.EQUAL, condition, self.register(0))

    def repeat(self, step: Repeat) -> None:
        (body,) = step.blocks
        for buffer in step.buffers:
            if buffer.contents:
                self.provide(buffer)
        self.assign(step.entry)
        # What is computed from here on may change with each iteration, or never be computed.
        self.computed = self.computed.new_child()
        start = len(self.code)
        leave = self.emit(Op.JUMP_UNLESS, self.register(step.condition), 0)
        self.block(body)
        self.at(step.node)
        self.assign(body.results)
        self.emit(Op.REPEAT, start, reason="it was stopped")
        self.computed = self.computed.parents
        self.code[leave + 2] = len(self.code)
        self.assign(step.results)

    def assign(self, pairs: Sequence[tuple[Size, Dim]]) -> None:
        """Set the variables all at once, since one's new value may be another's old one."""
        first = self.fresh(len(pairs))
        for held, (_, value) in enumerate(pairs, first):
            self.emit(Op.MOVE, held, self.register(value))
        for held, (variable, _) in enumerate(pairs, first):
            self.emit(Op.MOVE, self.register(variable), held)


def _output_groups(block: Block, times: Sequence[int]) -> dict[int, list[Output]]:
    """The outputs to make before each step. Each group costs a return to Python."""
    first_use = {}
    for position, step in reversed(list(enumerate(block.steps))):
        inner = [s for b in step.blocks for s in all_steps(b)] if isinstance(step, Nested) else []
        first_use.update({buffer: position for s in (step, *inner) for buffer in s.buffers})

    def earliest(output: Output) -> int:
        growth = output.view.buffer.growth
        needed = [*output.view.shape, *([growth.appends] if growth else [])]
        return bisect.bisect(times, sizes.time_of(needed))

    groups: dict[int, list[Output]] = {}
    waiting = sorted(block.outputs, key=earliest)
    while waiting:
        deadline = min(first_use.get(output.view.buffer, len(times)) for output in waiting)
        ready = [output for output in waiting if earliest(output) <= deadline]
        groups[earliest(ready[-1])] = sorted(ready, key=lambda output: output.position)
        waiting = waiting[len(ready) :]
    return groups
