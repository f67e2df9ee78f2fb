"""Integer dot products in the CPU's own instructions. Every form is exact, so all agree.

Each int32 lane of a sum takes the products of the four bytes, or the two 16-bit words, that lie in
that lane of the operands.
"""

from ortcore_native.language.operations import concatenate
from ortcore_native.language.types import I8, I16, I32, U8, U16, DType
from ortcore_native.language.values import Value
from ortcore_native.target import Target

# LLVM's x86 intrinsics, by the bytes of a vector.
_PMADDUBSW = {16: "ssse3.pmadd.ub.sw.128", 32: "avx2.pmadd.ub.sw", 64: "avx512.pmaddubs.w.512"}
_PMADDWD = {16: "sse2.pmadd.wd", 32: "avx2.pmadd.wd", 64: "avx512.pmaddw.d.512"}
_VPDPBUSD = {size: f"avx512.vpdpbusd.{8 * size}" for size in (16, 32, 64)}
_SDOT = {16: "neon.sdot.v4i32.v16i8"}


def sums_bytes(target: Target) -> bool:
    """Whether one instruction adds products of bytes to 32 bits."""
    return any(map(target.has, ("avxvnni", "avx512vnni", "dotprod")))


def sums_pairs(target: Target) -> bool:
    """Whether products of bytes pass through 16 bits, which makes a `ByteSum`'s `run` matter."""
    return target.has("ssse3") and not sums_bytes(target)


def left_type(target: Target) -> DType:
    """The type of a `ByteSum`'s left operand. The right one is int8."""
    return I8 if target.has("dotprod") else U8


def _widest(target: Target) -> int:
    """The bytes of the widest vector of integers."""
    return 64 if target.has("avx512bw") else 32 if target.has("avx2") else 16


def instruction(names: dict[int, str], dtype: DType, *operands: Value) -> Value:
    """On operands of one size, in pieces if the CPU's instruction is narrower."""
    code, size = operands[0].code, operands[0].lanes * operands[0].dtype.itemsize
    width = min(size, _widest(code.target))
    name = f"llvm.{'x86' if code.target.architecture == 'x86_64' else 'aarch64'}.{names[width]}"
    results = []
    for pieces in zip(*(operand.split(size // width) for operand in operands)):
        result = Value(code, dtype, width // dtype.itemsize, "")
        result.name = code.call(name, result.type, [(x.type, x.name) for x in pieces])
        results.append(result)
    return concatenate(results)


def dot_words(a: Value, b: Value) -> Value:
    """The sums of neighbouring products of int16, as int32."""
    if a.code.target.has("sse2"):
        return instruction(_PMADDWD, I32, a, b)
    products = a.to(I32) * b.to(I32)
    return products.shuffle(range(0, a.lanes, 2)) + products.shuffle(range(1, a.lanes, 2))


def _even_and_odd(x: Value) -> tuple[Value, Value]:
    words = x.bits_as(I16 if x.dtype == I8 else U16)
    return (words << 8 >> 8).bits_as(I16), (words >> 8).bits_as(I16)


def _added(a: Value | None, b: Value) -> Value:
    total = b if a is None else a + b
    target = total.code.target
    if not target.has("sse2") or total.lanes * total.dtype.itemsize > _widest(target):
        return total
    # Empty assembly keeps the sums in the order written. LLVM's own order runs out of registers.
    effects = "nounwind memory(inaccessiblemem: readwrite)"
    return total.derived(f'call {total.type} asm sideeffect "", "=v,0"({total}) {effects}')


def add_words(total: Value, a: Value, b: Value) -> Value:
    return _added(total, dot_words(a, b))


class ByteSum:
    """A sum of products of bytes, within one loop body.

    Without VNNI, x86 adds each two neighbouring products in 16 bits. The caller promises that
    those sums fit, even when added up over each `run` calls of `add`. Longer runs are faster.
    Bytes that have been widened to int16 need no such promise.
    """

    def __init__(self, run: int, start: Value | None = None) -> None:
        self._run, self._total = run, start
        self._pairs: Value | None = None
        self._calls = 0

    def add(self, left: Value, right: Value) -> None:
        target = left.code.target
        if left.dtype == I16:
            self._total = _added(self._total, dot_words(left, right))
        elif sums_bytes(target):
            zero = Value.constant(left.code, 0, I32, left.lanes // 4)
            names = _SDOT if target.has("dotprod") else _VPDPBUSD
            self._total = instruction(
                names, I32, zero if self._total is None else self._total, left, right
            )
        elif sums_pairs(target):
            self._pairs = _added(self._pairs, instruction(_PMADDUBSW, I16, left, right))
            self._calls += 1
            if self._calls % self._run == 0:
                self._widen()
        else:
            for a, b in zip(_even_and_odd(left), _even_and_odd(right)):
                self._total = _added(self._total, dot_words(a, b))

    def total(self) -> Value:
        self._widen()
        assert self._total is not None
        return self._total

    def _widen(self) -> None:
        if self._pairs is not None:
            self._total = _added(self._total, dot_words(self._pairs, self._pairs.like(1)))
            self._pairs = None
