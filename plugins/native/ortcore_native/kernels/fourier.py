"""Fast Fourier transforms, by Stockham's algorithm with mixed radices.

Each lane of a vector holds another signal, so a signal has the same bits in any batch and at any
vector width. A task copies its signals into scratch memory, transforms them, and copies them out.
It computes in the type of the roots.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ortcore_native.kernels.elementwise import matrix_starts
from ortcore_native.language import Builder, DType, Pointer, Value, computed_in, fma, minimum, where
from ortcore_native.target import Target

# These have butterflies of their own. Any other radix takes time in proportion to its size.
_FAST_RADICES = (2, 3, 4, 5)

# A tensor with its strides: along the batch's axes, along a signal, and between a number's parts.
Signals = tuple[Pointer, list[Value]]


def signals_per_task(target: Target, dtype: DType) -> int:
    return target.vector_bytes // dtype.itemsize


class _Complex(NamedTuple):
    real: Value
    imaginary: Value

    def plus(self, other: "_Complex") -> "_Complex":
        return _Complex(self.real + other.real, self.imaginary + other.imaginary)

    def minus(self, other: "_Complex") -> "_Complex":
        return _Complex(self.real - other.real, self.imaginary - other.imaginary)

    def plus_scaled(self, other: "_Complex", factor: Value | float) -> "_Complex":
        return _Complex(*(fma(part, factor, own) for own, part in zip(self, other)))

    def times(self, other: "_Complex") -> "_Complex":
        (a, b), (c, d) = self, other
        return _Complex(fma(a, c, -(b * d)), fma(a, d, b * c))

    def times_minus_i(self) -> "_Complex":
        return _Complex(self.imaginary, -self.real)


class _Points(NamedTuple):
    """Complex numbers in memory: `lanes` real parts, then as many imaginary ones."""

    start: Pointer
    lanes: int

    def place(self, index: Value | int, part: Value | int = 0) -> Pointer:
        return self.start + (2 * index + part) * self.lanes

    def read(self, index: Value | int) -> _Complex:
        return _Complex(*(self.place(index, part).load(self.lanes) for part in range(2)))

    def write(self, index: Value, number: _Complex) -> None:
        for part, value in enumerate(number):
            self.place(index, part).store(value)


def _butterfly(x: Sequence[_Complex]) -> list[_Complex]:
    """The transform of two, four or an odd number of points."""
    radix = len(x)
    if radix == 2:
        return [x[0].plus(x[1]), x[0].minus(x[1])]
    if radix == 4:
        (a, b), (c, d) = _butterfly(x[::2]), _butterfly(x[1::2])
        return [a.plus(c), b.plus(d.times_minus_i()), a.minus(c), b.minus(d.times_minus_i())]
    pairs = {n: _butterfly([x[n], x[-n]]) for n in range(1, radix // 2 + 1)}
    results = [x[0]] * radix
    for u, (total, _) in pairs.items():
        even, odd = x[0], _Complex(x[0].real.like(0), x[0].real.like(0))
        for n, (both, difference) in pairs.items():
            even = even.plus_scaled(both, math.cos(2 * math.pi * n * u / radix))
            odd = odd.plus_scaled(difference, math.sin(2 * math.pi * n * u / radix))
        results[0] = results[0].plus(total)
        results[u], results[-u] = _butterfly([even, odd.times_minus_i()])
    return results


class _Pass(NamedTuple):
    """Splits `done` interleaved transforms into `radix` times as many of `rest` points each."""

    source: _Points
    target: _Points
    roots: _Points
    done: Value
    rest: Value

    def fast(self, k: Builder, radix: int) -> None:
        source, target, roots, done, rest = self
        for j in k.range(rest):
            # A root of one is skipped, which also keeps an infinity from becoming NaN.
            for is_first in k.either(j == 0):
                turns = [] if is_first else [roots.read(done * j * u) for u in range(1, radix)]
                for q in k.range(done):
                    y = _butterfly([source.read(q + done * (j + t * rest)) for t in range(radix)])
                    for u, turn in enumerate(turns, 1):
                        y[u] = y[u].times(turn)
                    for u, point in enumerate(y):
                        target.write(q + done * (radix * j + u), point)

    def general(self, k: Builder, radix: Value) -> None:
        source, target, roots, done, rest = self
        apart = done * rest
        for first in k.range(apart):
            j, q = first // done, first % done
            for u in k.range(radix):
                parts, power = [k.variable(part) for part in source.read(first)], k.variable(0)
                for t in k.range(1, radix):
                    power.value += where(power.value + u < radix, u, u - radix)
                    term = source.read(first + t * apart).times(roots.read(power.value * apart))
                    for total, part in zip(parts, term):
                        total.value += part
                point = _Complex(*(total.value for total in parts))
                target.write(q + done * (radix * j + u), point.times(roots.read(done * j * u)))


def _transformed(
    k: Builder, points: _Points, length: Value, radices: Pointer, roots: Pointer
) -> _Points:
    """The passes go back and forth between `points` and as many after them."""
    done, number = k.variable(1), k.variable(0)

    def half(which: Value) -> _Points:
        return _Points(points.place(which % 2 * length), points.lanes)

    with k.loop() as passes:
        passes.end_if(done.value >= length)
        radix = radices[number.value]
        rest = length // (done.value * radix)
        step = _Pass(
            half(number.value), half(number.value + 1), _Points(roots, 1), done.value, rest
        )
        for fast in k.switch(radix, _FAST_RADICES):
            step.fast(k, fast)
        with k.when(radix > max(_FAST_RADICES)):
            step.general(k, radix)
        done.value, number.value = done.value * radix, number.value + 1
    return half(number.value)


def _mirror(k: Builder, points: _Points, length: Value, imaginary: int) -> None:
    """Complete the spectrum of a real signal from its first half."""
    zero = k.constant(0, points.start.dtype, points.lanes)
    for index in (0, _last_real_bin(length)):
        points.place(index, imaginary).store(zero)
    for index in k.range(1, (length + 1) // 2):
        for part, value in enumerate(points.read(index)):
            points.place(length - index, part).store(-value if part == imaginary else value)


def _last_real_bin(length: Value) -> Value:
    return where(length % 2 == 0, length // 2, 0)


def transform(
    k: Builder,
    batch: list[Value],
    x: Signals,
    y: Signals,
    window: Pointer | None,
    counts: list[Value],
    parts: Value,
    radices: Pointer,
    roots: Pointer,
    *,
    gives_real: bool,
    is_inverse: bool,
) -> None:
    """`counts` are the points to read, to transform and to write; the second is the largest.

    The product of `radices` is that length, and `roots` has the powers of exp(-2 pi i / length).
    `parts` tells whether the input is real (1) or complex (2).
    """
    given, length, wanted = counts
    lanes = signals_per_task(k.target, roots.dtype)
    points, zero = _Points(k.scratch(roots.dtype), lanes), k.constant(0, roots.dtype, lanes)
    # Swapping the parts before and after a transform inverts it.
    real, imaginary = (1, 0) if is_inverse else (0, 1)
    signals = math.prod(batch, start=k.constant(1))
    for task in k.tasks():
        count = minimum(signals - task * lanes, lanes)
        for index in k.range(length):
            points.write(index, _Complex(zero, zero))
        for lane in k.range(count):
            (source,) = matrix_starts(task * lanes + lane, batch, [x])
            for part in k.range(parts):
                held = points.place(0, part ^ real) + lane
                for index in k.range(given):
                    value = source[index * x[1][-2] + part * x[1][-1]].to(roots.dtype)
                    weighted = value * window[index].to(roots.dtype) if window else value
                    held[index * 2 * lanes] = weighted
        if gives_real:
            _mirror(k, points, length, imaginary)
        result = _transformed(k, points, length, radices, roots)
        with k.when(parts == 1):
            for real_bin in (0, _last_real_bin(length)):
                result.place(real_bin, imaginary).store(zero)
        for lane in k.range(count):
            (target,) = matrix_starts(task * lanes + lane, batch, [y])
            for index in k.range(wanted):
                for offset, half in enumerate([real] if gives_real else [real, imaginary]):
                    value = result.place(index, half)[lane]
                    scaled = value / length.to(roots.dtype) if is_inverse else value
                    target[index * y[1][-2] + offset] = scaled.to(computed_in(target.dtype))
