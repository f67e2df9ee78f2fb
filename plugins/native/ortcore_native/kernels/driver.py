"""The loop that walks a program's table of instructions. One copy serves every model."""

import ctypes

from ortcore_native.language import (
    I8,
    I16,
    I32,
    I64,
    U8,
    U16,
    U32,
    Builder,
    Pointer,
    Routine,
    Value,
    maximum,
    minimum,
    where,
)
from ortcore_native.runtime.layout import Header, Op, Pool

# Below this much work, roughly in bytes moved or operations done, threads cost more than they save.
PARALLEL_WORK = 60_000
# What the driver's own part of a loop's iteration counts as.
_ITERATION_WORK = 2**13

# NumPy's PyArrayObject, in words after Python's header. This much of it is a stable ABI.
_HEADER_WORDS = object.__basicsize__ // ctypes.sizeof(ctypes.c_void_p)
_DATA, _RANK, _SIZES, _STRIDES, _BASE, _DTYPE, _FLAGS = range(_HEADER_WORDS, _HEADER_WORDS + 7)
_CONTIGUOUS_AND_ALIGNED = 0x101
_TUPLE_ITEMS = tuple.__basicsize__ // ctypes.sizeof(ctypes.c_void_p)
_INTEGERS = {-8: I64, -4: I32, -2: I16, -1: I8, 4: U32, 2: U16, 1: U8}


def drive(k: Builder) -> None:
    """Run from `Header.RESUME_AT`. Its arguments are the registers, and a tuple of arrays.

    Returns zero at the end, the position of an instruction after which it paused, or minus that of
    one that failed.
    """
    _Driver(k).write()


class _Driver:
    def __init__(self, k: Builder) -> None:
        self.k, self.registers = k, k.arguments
        self.code = Pointer.at(self.registers[Header.CODE], I64)
        self.pool = Pointer.at(self.registers[Header.POOL], I64)
        self.next = k.variable(self.registers[Header.RESUME_AT])
        self.result, self.work = k.variable(0), k.variable(0)
        self.is_counted = k.variable(k.constant(0) != 0)

    def write(self) -> None:
        k = self.k
        with k.loop() as self.loop:
            self.at = self.next.value
            for op in k.switch(self.code[self.at], list(Op)):
                self.next.value += 1 + self.instruction(Op(op))
        with k.when(self.is_counted.value):
            (self.pool + Pool.CALLERS).atomic("add", -1)
        k.finish(self.result.value)

    def number(self, position: int | Value) -> Value:
        return self.code[self.at + position + 1]

    def read(self, position: int | Value) -> Value:
        return self.registers[self.number(position)]

    def set_result(self, value: Value) -> None:
        self.registers[self.number(0)] = value

    def stop_if(self, condition: Value, result: Value) -> None:
        self.result.value = result
        self.loop.end_if(condition)

    def fail_if(self, condition: Value) -> None:
        self.stop_if(condition, -self.at)

    def pause_if(self, condition: Value, operands: int | Value) -> None:
        self.registers[Header.RESUME_AT] = self.at + operands + 1
        self.stop_if(condition, self.at)

    def instruction(self, op: Op) -> int | Value:
        """Write the instruction's branch, and give the number of its operands."""
        k = self.k
        always = k.constant(0) == 0
        if op is Op.DONE:
            self.stop_if(always, k.constant(0))
            return 0
        if op is Op.YIELD:
            self.pause_if(always, 0)
            return 0
        if op is Op.MOVE:
            self.set_result(self.read(1))
            return 2
        if op is Op.CHECK:
            self.fail_if(self.read(0) == 0)
            return 1
        if op is Op.JUMP_UNLESS:
            return where(self.read(0) == 0, self.number(1) - self.at - 1, 2)
        if op is Op.REPEAT:
            operands = self.number(0) - self.at - 1
            self.add_work(_ITERATION_WORK, operands)
            return operands
        if op is Op.LOAD:
            for size in k.switch(self.number(2), list(_INTEGERS)):
                self.set_result(Pointer.at(self.read(1), _INTEGERS[size])[0].to(I64))
        elif op is Op.STORE:
            for size in k.switch(self.number(2), (1, 2, 4, 8)):
                Pointer.at(self.read(0), _INTEGERS[-size])[0] = self.read(1).to(_INTEGERS[-size])
        elif op is Op.ALLOCATE:
            self.allocate(self.registers + self.number(1), self.read(2))
        elif op is Op.BIND:
            self.bind(self.registers + self.number(0), self.number(1), self.read(2), self.number(3))
            return 4
        elif op is Op.LAUNCH:
            return self.launch()
        else:
            self.set_result(self.arithmetic(op, self.read(1), self.read(2)))
        return 3

    def arithmetic(self, op: Op, a: Value, b: Value) -> Value:
        if op in (Op.ADD, Op.MULTIPLY):
            result, overflowed = self.k.checked("add" if op is Op.ADD else "mul", a, b)
            self.fail_if(overflowed)
            return result
        if op is Op.DIVIDE:
            self.fail_if((a == -(2**63)) & (b == -1))
            divisor = where(b == 0, 1, b)
            is_rounded_up = (a % divisor != 0) & ((a ^ b) < 0)
            return where(b == 0, 0, a // divisor - is_rounded_up.to(I64))
        if op in (Op.MINIMUM, Op.MAXIMUM):
            return minimum(a, b) if op is Op.MINIMUM else maximum(a, b)
        return (a < b if op is Op.LESS else a == b).to(I64)

    def allocate(self, slot: Pointer, size: Value) -> None:
        """A slot is an address and a capacity. It only grows, and lasts from call to call."""
        k, alignment = self.k, self.registers[Header.ALIGNMENT]
        self.fail_if((size < 0) | (size > 2**56))
        needed = maximum(size + alignment - 1, 1)
        with k.when(needed > slot[1]):
            # What has grown once, as a decoder's lengths do, will grow again.
            capacity = where(slot[1] > 0, needed + needed // 4, needed)
            k.call(self.registers[Header.FREE], slot[0])
            slot[0] = address = k.call(self.registers[Header.ALLOCATE], capacity)
            slot[1] = where(address == 0, 0, capacity)
            self.fail_if(address == 0)
        # At the slot's end, where a test can put an unreadable page.
        self.set_result((slot[0] + slot[1] - size) & -alignment)

    def bind(self, results: Pointer, position: Value, dtype: Value, rank: Value) -> None:
        arrays = Pointer.at(self.k.parameters[0], I64) + _TUPLE_ITEMS
        array = Pointer.at(arrays[position], I64)
        self.fail_if(array[_HEADER_WORDS - 1] != self.registers[Header.ARRAY_TYPE])
        flags = (array + _FLAGS).cast(I32)[0] & _CONTIGUOUS_AND_ALIGNED
        self.fail_if(
            (array[_DTYPE] != dtype)
            | ((array + _RANK).cast(I32)[0].to(I64) != rank)
            | (flags != _CONTIGUOUS_AND_ALIGNED)
        )
        results[0] = array[_DATA]
        for axis in self.k.range(rank):
            results[axis + 1] = Pointer.at(array[_SIZES], I64)[axis]

    def launch(self) -> Value:
        k, registers = self.k, self.registers
        kernel, tasks, work, scratch, scratch_bytes = map(self.read, range(5))
        count, arguments = self.number(5), Pointer.at(registers[Header.ARGUMENTS], I64)
        with k.when(tasks > 0):
            for position in k.range(count):
                arguments[position] = self.read(position + 6)
            for is_large in k.either(work >= PARALLEL_WORK):
                if is_large:
                    self.count_caller()
                    dispatch = Routine(k, registers[Header.DISPATCH], self.pool)
                    threads = registers[Header.THREADS]
                    failed = dispatch(kernel, arguments, tasks, threads, scratch, scratch_bytes)
                else:
                    failed = Routine(k, kernel, arguments)(0, tasks, scratch)
                self.fail_if(failed != 0)
            self.add_work(minimum(work, 2**56), count + 6)
        return count + 6

    def add_work(self, work: int | Value, operands: Value) -> None:
        self.work.value += work
        self.pause_if(self.work.value >= self.registers[Header.WORK_BETWEEN_PAUSES], operands)

    def count_caller(self) -> None:
        with self.k.when(~self.is_counted.value):
            (self.pool + Pool.CALLERS).atomic("add", 1)
            self.is_counted.value = True
