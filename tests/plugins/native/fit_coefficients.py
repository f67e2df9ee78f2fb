"""Run this to write `ortcore_native.functions.coefficients`. It needs mpmath.

Each fit minimises the largest weighted error on a grid. Coefficients are rounded to their type one
at a time, lowest first, and the rest are fitted again to make up for it.
"""

from pathlib import Path

import mpmath as mp
import numpy as np

POINTS = 300
HEADER = '''"""Minimax polynomials, lowest power first.

tests/plugins/native/fit_coefficients.py writes this file, and says what each approximates.
"""

from ortcore_native.language import F32, F64
'''


def grid(low, high):
    angles = (mp.pi * (n + 0.5) / POINTS for n in range(POINTS))
    return np.array([low + (high - low) * (1 - mp.cos(angle)) / 2 for angle in angles])


def minimax(matrix, target):
    """The x with the least largest element of `matrix @ x - target`, by Lawson's iteration."""
    basis, triangle = np.linalg.qr(matrix.astype(float))
    target, weights = target.astype(float), np.ones(len(target))
    for _ in range(200):
        root = np.sqrt(weights)
        x = np.linalg.lstsq(basis * root[:, None], target * root)[0]
        weights = weights * abs(basis @ x - target) + 1e-300
        weights /= weights.max()
    return np.linalg.solve(triangle, x)


def rounded_fit(matrix, target, dtype):
    found = np.array([mp.mpf(0)] * matrix.shape[1])
    for fixed in (0, 0, *range(len(found))):
        if fixed:
            found[fixed - 1] = mp.mpf(float(dtype(found[fixed - 1])))
        found[fixed:] += minimax(matrix[:, fixed:], target - matrix @ found)
    found = [float(dtype(c)) for c in found]
    return found, float(max(abs(target - matrix @ np.array(found, object))))


def polynomial_fit(function, weight, low, high, count, dtype):
    points = grid(mp.mpf(low), mp.mpf(high))
    matrix = np.array([[weight(x) * x**n for n in range(count)] for x in points])
    return rounded_fit(matrix, np.array([weight(x) * function(x) for x in points]), dtype)


def odd(function, high):
    """P, where function(x) = x + x**3 * P(x**2)."""

    def tail(z):
        return (function(mp.sqrt(z)) / mp.sqrt(z) - 1) / z

    return tail, lambda z: z / (1 + z * tail(z)), 0, high**2


def erf_ratio(length):
    """P and Q, where u = (x + x P(x**2)) / Q(x**2) and erf(x) = 2 u / (1 + u**2)."""
    x = grid(mp.mpf(0), mp.mpf(4))
    u = np.array([mp.tanh(mp.atanh(mp.erf(point)) / 2) for point in x])
    powers = np.array([[point ** (2 * n) for n in range(length + 1)] for point in x])
    terms = np.hstack([powers[:, :-1] * x[:, None], powers[:, 1:] * -u[:, None]])
    # Where erf no longer depends on u to first order, the constant stands for the second.
    slope = ((1 - u**2) / (1 + u**2) + 3e-4) / u
    # Near zero, rounding takes most of the error that is allowed. It is least just below 2.
    slope, first, divisor = slope * (1 + 4 * (1 - u) ** 2), 1.875, 1 + x**4
    for _ in range(4):
        weight = slope / divisor
        found, error = rounded_fit(terms * weight[:, None], (first * u - x) * weight, np.float32)
        divisor = powers @ [first, *found[length:]]
    return found[:length], [first, *found[length:]], error


def fits():
    """By name: the function, the weight of its error, its range, and its lengths by type."""
    step, ratio = 0.3467, 0.1716

    def log_tail(z):
        return (2 * mp.atanh(mp.sqrt(z)) / mp.sqrt(z) - 2) / z

    def long_log_tail(z):
        return (log_tail(z) - mp.mpf(2) / 3) / z

    def expm1_tail(r):
        return (mp.expm1(r) - r) / r**2

    def erfc_at(t):
        return mp.erfc(1 / (t + 0.25) - 2)

    return {
        "EXP": (lambda r: mp.expm1(r) / r, lambda r: r / mp.exp(r), -step, step, 5, 11),
        "EXPM1": (expm1_tail, lambda r: r**2 / mp.expm1(r), -step, step, 5, 10),
        "TANH": (*odd(mp.tanh, step / 2), 2, 6),
        "LOG": (log_tail, lambda z: z / 2, 0, ratio**2, 3, 7),
        "LONG_LOG": (long_log_tail, lambda z: z**2, 0, ratio**2, 0, 8),
        "SIN": (*odd(mp.sin, 0.8), 3, 6),
        "COS": (lambda z: (mp.cos(mp.sqrt(z)) - 1) / z, lambda z: z, 0, 0.64, 3, 7),
        "ATAN": (*odd(mp.atan, 1), 8, 20),
        "ASIN": (*odd(mp.asin, 0.5), 5, 12),
        "ERF": (lambda z: mp.erf(mp.sqrt(z)) / mp.sqrt(z) - 1, lambda z: 1, 0, 1, 0, 12),
        "ERFC": (
            lambda t: erfc_at(t) * mp.exp((1 / (t + 0.25) - 2) ** 2),
            lambda t: mp.exp(-((1 / (t + 0.25) - 2) ** 2)),
            -1 / 8, 1 / 12, 0, 12,
        ),
    }  # fmt: skip


def listed(numbers, dtype):
    return f"({', '.join(str(dtype(number)) for number in numbers)})"


def main():
    mp.mp.dps = 50
    lines = [HEADER]
    for name, (*problem, short, long) in fits().items():
        entries = []
        for label, dtype, count in (("F32", np.float32, short), ("F64", np.float64, long)):
            if count:
                found, error = polynomial_fit(*problem, count, dtype)
                print(f"{name} {label}: {error / np.finfo(dtype).eps:.3f} eps")
                entries.append(f"{label}: {listed(found, dtype)}")
        lines.append(f"{name} = {{{', '.join(entries)}}}")
    above, below, error = erf_ratio(4)
    print(f"ERF_RATIO F32: {error / np.finfo(np.float32).eps:.3f} eps")
    lines.append(f"ERF_RATIO = {listed(above, np.float32)}, {listed(below, np.float32)}")
    package = Path(__file__).parents[3] / "plugins/native/ortcore_native"
    (package / "functions/coefficients.py").write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main()
