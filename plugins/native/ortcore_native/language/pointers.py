"""Typed addresses. Nothing here checks bounds: a kernel's sizes must keep it inside its tensors."""

from typing import NamedTuple, TypeAlias

from ortcore_native.language.code import Code
from ortcore_native.language.halves import narrowed, widened
from ortcore_native.language.operations import maximum, minimum, where
from ortcore_native.language.types import (
    BF16,
    BOOL,
    F16,
    I32,
    I64,
    U8,
    U16,
    DType,
    computed_in,
    spelled,
    suffix,
)
from ortcore_native.language.values import Operand, Value, alike

Index: TypeAlias = Value | int


class Span(NamedTuple):
    """`lanes` elements from `start`, of which only the first `present` exist, unless it is None."""

    start: Index
    lanes: int
    present: Value | None = None

    def masked(self, value: Value, fill: Operand) -> Value:
        """`value`, with `fill` in the lanes that do not exist."""
        if self.present is None:
            return value
        return where(_mask(self.present, self.lanes), value, fill)


def _mask(count: Value, lanes: int) -> Value:
    """A count may be negative or above `lanes`, but must fit 32 bits."""
    return Value.constant(count.code, range(lanes), I32) < count.to(I32)


def rounded_to(value: Value, dtype: DType) -> Value:
    """What storing `value` as a `dtype` and loading it again would give."""
    return widened(narrowed(value, dtype), dtype) if dtype in (F16, BF16) else value


class Pointer:
    """`p + n` counts elements. `p[i]` is a scalar and `p[span]` a vector; both can be set."""

    def __init__(self, code: Code, dtype: DType, name: str) -> None:
        self.code, self.dtype, self.name = code, dtype, name
        self._stored = U8 if dtype == BOOL else U16 if dtype in (F16, BF16) else dtype

    @classmethod
    def at(cls, address: Value, dtype: DType) -> "Pointer":
        return cls(address.code, dtype, address.code.assign(f"inttoptr {address} to ptr"))

    @property
    def address(self) -> Value:
        return Value(self.code, I64, 1, self.code.assign(f"ptrtoint ptr {self.name} to i64"))

    def cast(self, dtype: DType) -> "Pointer":
        return Pointer(self.code, dtype, self.name)

    def __add__(self, offset: Index) -> "Pointer":
        index = offset.to(I64) if isinstance(offset, Value) else f"i64 {offset}"
        moved = f"getelementptr {spelled(self._stored)}, ptr {self.name}, {index}"
        return Pointer(self.code, self.dtype, self.code.assign(moved))

    def __getitem__(self, index: Index | Span) -> Value:
        if isinstance(index, Span):
            return (self + index.start).load(index.lanes, index.present)
        return (self + index).load()

    def __setitem__(self, index: Index | Span, value: Operand) -> None:
        if not isinstance(value, Value):
            value = Value.constant(self.code, value, computed_in(self.dtype))
        if isinstance(index, Span):
            (self + index.start).store(value.splat(index.lanes), index.present)
        else:
            (self + index).store(value)

    def load(self, lanes: int = 1, count: Value | None = None) -> Value:
        """With a `count`, later lanes are not read, and are zero."""
        kind = spelled(self._stored, lanes)
        if count is None:
            name = self.code.assign(f"load {kind}, ptr {self.name}, align 1")
        else:
            mask = _mask(count, lanes)
            arguments = [("ptr", self.name), (mask.type, mask.name), (kind, "zeroinitializer")]
            name = self.code.call(f"llvm.masked.load.{self._suffix(lanes)}", kind, arguments)
        return self._loaded(Value(self.code, self._stored, lanes, name))

    def store(self, value: Value, count: Value | None = None) -> None:
        if value.dtype != computed_in(self.dtype):
            raise TypeError(f"a {value.dtype} cannot be stored as a {self.dtype}")
        is_half = self.dtype in (F16, BF16)
        bits = narrowed(value, self.dtype) if is_half else value.to(self._stored)
        if count is None:
            self.code.do(f"store {bits}, ptr {self.name}, align 1")
        elif bits.lanes.bit_count() == 1 and not self.code.target.masks_stores(bits.dtype.itemsize):
            self._store_by_halves(bits, count)
        else:
            mask = _mask(count, bits.lanes)
            arguments = [(bits.type, bits.name), ("ptr", self.name), (mask.type, mask.name)]
            self.code.call(f"llvm.masked.store.{self._suffix(bits.lanes)}", "void", arguments)

    def _store_by_halves(self, bits: Value, count: Value) -> None:
        """One plain store for each bit that is set in the count."""
        code, count = self.code, minimum(maximum(count.to(I64), 0), bits.lanes)
        for width in [bits.lanes >> shift for shift in range(bits.lanes.bit_length())]:
            taken, after = code.fresh(), code.fresh()
            is_set, part = count & width != 0, bits.shuffle(range(width))
            code.do(f"br {is_set}, label %{taken}, label %{after}")
            code.do(f"{taken}:")
            code.do(f"store {part}, ptr {(self + (count & -2 * width)).name}, align 1")
            code.do(f"br label %{after}")
            code.do(f"{after}:")
            if width < bits.lanes:
                bits = where(is_set, bits.shuffle(range(width, 2 * width)), part)

    def stream(self, value: Value) -> None:
        """Store whole vectors without reading their cache lines first, or keeping them.

        The address must be a multiple of 16. End the kernel with `k.finish_streams()`.
        """
        self.code.do(f"store {value}, ptr {self.name}, align 16, !nontemporal !{{i32 1}}")

    def gather(self, offsets: Value) -> Value:
        """An element for each lane's offset. Scalar loads: many CPUs' own gathers are slower."""
        raw = self.cast(self._stored)
        result = Value(self.code, self._stored, offsets.lanes, "poison")
        for lane in range(offsets.lanes):
            result = result.with_lane(lane, raw[offsets.lane(lane)])
        return self._loaded(result)

    def prefetch(self) -> None:
        """Start to read this cache line. Any address is safe."""
        arguments = [("ptr", self.name), ("i32", "0"), ("i32", "3"), ("i32", "1")]
        self.code.call("llvm.prefetch.p0", "void", arguments)

    def atomic_load(self) -> Value:
        """Of an int64, as are the other atomic operations."""
        loaded = self.code.assign(f"load atomic i64, ptr {self.name} seq_cst, align 8")
        return Value(self.code, I64, 1, loaded)

    def atomic(self, operation: str, operand: Operand) -> Value:
        """LLVM's "add", "xchg", "or" and the like. Returns what was there before."""
        _, value = alike(Value.constant(self.code, 0, I64), operand)
        return value.derived(f"atomicrmw {operation} ptr {self.name}, {value} seq_cst")

    def _loaded(self, bits: Value) -> Value:
        return widened(bits, self.dtype) if self.dtype in (F16, BF16) else bits.to(self.dtype)

    def _suffix(self, lanes: int) -> str:
        return f"{suffix(self._stored, lanes)}.p0"
