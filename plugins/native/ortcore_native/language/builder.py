"""Control flow and calls. A `for` over one of these generators writes a loop of the kernel."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from ortcore_native.language.code import PARAMETERS, Code
from ortcore_native.language.pointers import Index, Pointer, Span
from ortcore_native.language.types import BOOL, I64, U8, DType, spelled
from ortcore_native.language.values import Operand, Value, alike
from ortcore_native.target import Target

# A frame above a page needs a probe on Windows, which the process may not export.
_MAX_STACK_BYTES = 2048


class Variable:
    """Holds a `value` that loops and branches may change."""

    def __init__(self, first: Value) -> None:
        self._first = first
        self._slot = first.code.stack_slot(first.type, 64)
        self.value = first

    @property
    def value(self) -> Value:
        return self._first.derived(f"load {self._first.type}, ptr {self._slot}")

    @value.setter
    def value(self, new: Operand) -> None:
        _, value = alike(self._first, new)
        if value.lanes != self._first.lanes:
            raise TypeError(f"a variable of {self._first.lanes} lanes cannot hold {value.lanes}")
        value.code.do(f"store {value}, ptr {self._slot}")


class Routine:
    """Another kernel function, with its arguments bound. It reads the rest as `k.parameters`."""

    def __init__(self, k: "Builder", function: Value, arguments: Pointer) -> None:
        self._k, self.function, self.arguments = k, function, arguments

    def __call__(self, *parameters: Index | Pointer) -> Value:
        padding = [0] * (PARAMETERS - len(parameters))
        return self._k.call(self.function, self.arguments, *parameters, *padding)


class Builder:
    """The `k` that every kernel takes first."""

    def __init__(self, target: Target, code: Code | None = None) -> None:
        self.target = target
        self.code = code or Code(target)
        self.arguments = Pointer(self.code, I64, "%arguments")
        self.parameters = [Value(self.code, I64, 1, f"%parameter{n}") for n in range(PARAMETERS)]
        self._stack_bytes = 0

    @classmethod
    def of(cls, value: Value) -> "Builder":
        """For a function of values that needs a loop or a branch in their kernel."""
        return cls(value.code.target, value.code)

    def constant(self, number: Any, dtype: DType = I64, lanes: int = 1) -> Value:
        """One number in every lane, or a sequence of numbers."""
        return Value.constant(self.code, number, dtype, lanes)

    def variable(self, first: Value | int) -> Variable:
        return Variable(self._value(first))

    def array(self, dtype: DType, count: int) -> Pointer:
        """A small array on the stack, aligned for vectors and not initialised."""
        self._stack_bytes += count * dtype.itemsize
        if self._stack_bytes > _MAX_STACK_BYTES:
            raise TypeError("too much for the stack: ask `launch` for scratch memory")
        slot = self.code.stack_slot(f"[{count * dtype.itemsize} x i8]", 64)
        return Pointer(self.code, dtype, slot)

    def tasks(self) -> Iterator[Value]:
        """This thread's share of the launch's tasks."""
        return self.range(*self.task_range)

    @property
    def task_range(self) -> tuple[Value, Value]:
        """The first of those tasks, and the one after the last."""
        return self.parameters[0], self.parameters[1]

    def scratch(self, dtype: DType = U8) -> Pointer:
        """This thread's scratch memory, of the size that the launch asked for."""
        return Pointer.at(self.parameters[2], dtype)

    def range(self, *bounds: Index) -> Iterator[Value]:
        """As Python's, with a positive step."""
        start, stop, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
        counter = self.variable(start)
        with self.loop() as loop:
            index = counter.value
            loop.end_if(index >= stop)
            yield index
            counter.value = index + step

    def spans(self, count: Index, lanes: int) -> Iterator[Span]:
        """Vectors that cover `count` elements. The body is written again for a partial one."""
        whole = count - count % lanes
        for start in self.range(0, whole, lanes):
            yield Span(start, lanes)
        if lanes > 1 and (isinstance(count, Value) or count % lanes):
            rest = self._value(count - whole)
            with self.when(rest > 0):
                yield Span(whole, lanes, rest)

    @contextlib.contextmanager
    def loop(self) -> Iterator["Loop"]:
        """Repeats until its `end_if`."""
        start, loop = self.code.fresh(), Loop(self, self.code.fresh())
        self._jump(start, then=start)
        yield loop
        self._jump(start, then=loop.end)

    @contextlib.contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        taken, after = self.code.fresh(), self.code.fresh()
        self._branch(condition, taken, after, then=taken)
        yield
        self._jump(after, then=after)

    def either(self, condition: Value) -> Iterator[bool]:
        """If and else: yields True while the first branch is written, then False."""
        first, second, after = (self.code.fresh() for _ in range(3))
        self._branch(condition, first, second, then=first)
        yield True
        self._jump(after, then=second)
        yield False
        self._jump(after, then=after)

    def switch(self, selector: Value, cases: Sequence[int]) -> Iterator[int]:
        """Yields each case while its branch is written. Any other value runs none."""
        labels, after = {case: self.code.fresh() for case in cases}, self.code.fresh()
        table = " ".join(f"{selector.like(case)}, label %{label}" for case, label in labels.items())
        self.code.do(f"switch {selector}, label %{after} [{table}]")
        for case, label in labels.items():
            self.code.do(f"{label}:")
            yield case
            self.code.do(f"br label %{after}")
        self.code.do(f"{after}:")

    def finish(self, result: Index = 0) -> None:
        self.code.do(f"ret {self._value(result)}")
        self.code.do(f"{self.code.fresh()}:")

    def fail_if(self, condition: Value) -> None:
        """Stop if any lane holds. The call is then declined, for the launch's `fault`."""
        with self.when(condition.any()):
            self.finish(1)

    def call(self, function: Value, *arguments: Index | Pointer) -> Value:
        """Call a C function at an address. Its arguments and result are 64 bits wide."""
        listed = ", ".join(
            f"ptr {a.name}" if isinstance(a, Pointer) else str(self._value(a)) for a in arguments
        )
        return function.derived(f"call i64 {Pointer.at(function, U8).name}({listed})")

    def instruction(self, intrinsic: str, dtype: DType, lanes: int, *operands: Value) -> Value:
        """One CPU's own instruction, by the full name of LLVM's intrinsic."""
        arguments = [(operand.type, operand.name) for operand in operands]
        name = self.code.call(intrinsic, spelled(dtype, lanes), arguments)
        return Value(self.code, dtype, lanes, name)

    def checked(self, operation: str, a: Value, b: Value) -> tuple[Value, Value]:
        """The int64 result of "add" or "mul", and whether it overflowed."""
        arguments = [(a.type, a.name), (b.type, b.name)]
        pair = self.code.call(f"llvm.s{operation}.with.overflow.i64", "{i64, i1}", arguments)
        field = f"extractvalue {{i64, i1}} {pair}"
        return a.derived(f"{field}, 0"), a.derived(f"{field}, 1", BOOL)

    def keep_order(self) -> None:
        """LLVM moves no load or store past here. Early loads can make it run out of registers."""
        self.code.do('fence syncscope("singlethread") seq_cst')

    def finish_streams(self) -> None:
        """Order this thread's streaming stores before its later ones, as x86 does not."""
        if self.target.architecture == "x86_64":
            self.code.call("llvm.x86.sse.sfence", "void", [])

    def pause(self) -> None:
        """Tell the CPU that this thread is spinning."""
        if self.target.architecture == "x86_64":
            self.code.call("llvm.x86.sse2.pause", "void", [])
        elif self.target.architecture == "aarch64":
            # YIELD takes no time on most cores.
            self.code.call("llvm.aarch64.isb", "void", [("i32", "15")])

    def _value(self, operand: Index) -> Value:
        return operand if isinstance(operand, Value) else self.constant(operand)

    def _jump(self, label: str, *, then: str) -> None:
        self.code.do(f"br label %{label}")
        self.code.do(f"{then}:")

    def _branch(self, condition: Value, if_true: str, if_false: str, *, then: str) -> None:
        self.code.do(f"br {condition}, label %{if_true}, label %{if_false}")
        self.code.do(f"{then}:")


class Loop:
    def __init__(self, k: Builder, end: str) -> None:
        self._k, self.end = k, end

    def end_if(self, condition: Value) -> None:
        onward = self._k.code.fresh()
        self._k._branch(condition, self.end, onward, then=onward)
