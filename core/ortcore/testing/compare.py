"""Comparing outputs: types and shapes exactly, integers exactly, floats within a tolerance."""

from typing import Any

import numpy as np

from ortcore.contract.types import Array

# As in ONNX's own test runner: bfloat16 cannot meet the cases' usual tolerance.
_BFLOAT16_RTOL = 2**-6


def mismatch(actual: Any, expected: Any, rtol: float = 1e-5, atol: float = 1e-6) -> str | None:
    """How two values, or lists of values, differ. None if they agree."""
    if isinstance(expected, list | tuple):
        if not isinstance(actual, list | tuple) or len(actual) != len(expected):
            return f"expected {len(expected)} values, got {actual!r:.200}"
        found = (mismatch(a, e, rtol, atol) for a, e in zip(actual, expected))
        return next((f"[{at}] {fault}" for at, fault in enumerate(found) if fault), None)
    if isinstance(expected, dict):
        if not isinstance(actual, dict) or actual.keys() != expected.keys():
            return f"expected the keys {list(expected)}, got {actual!r:.200}"
        values = [np.array([side[key] for key in expected]) for side in (actual, expected)]
        return _array_mismatch(values[0], values[1], rtol, atol)
    if expected is None:
        return None if actual is None else "expected no value"
    if not isinstance(actual, np.ndarray):
        return f"expected an array, got {type(actual).__name__}"
    return _array_mismatch(actual, np.asarray(expected), rtol, atol)


def assert_close(actual: Any, expected: Any, rtol: float = 1e-5, atol: float = 1e-6) -> None:
    if fault := mismatch(actual, expected, rtol, atol):
        raise AssertionError(fault)


def _array_mismatch(actual: Array, expected: Array, rtol: float, atol: float) -> str | None:
    if expected.dtype.kind in "OUS":
        texts = [item.decode() if isinstance(item, bytes) else str(item) for item in expected.flat]
        expected = np.array(texts, object).reshape(expected.shape)
        actual = actual.astype(object) if actual.dtype.kind == "U" else actual
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        wanted, found = (f"{array.dtype}{list(array.shape)}" for array in (expected, actual))
        return f"expected {wanted}, got {found}"
    name = expected.dtype.name
    if "float" in name or "complex" in name:
        wide = np.complex128 if "complex" in name else np.float64
        rtol = max(rtol, _BFLOAT16_RTOL) if name == "bfloat16" and rtol else rtol
        with np.errstate(all="ignore"):
            values = actual.astype(wide), expected.astype(wide)
            agree = np.isclose(*values, rtol, atol, equal_nan=True)
    else:
        agree = np.asarray(actual == expected)
    if agree.all():
        return None
    at = tuple(int(index) for index in np.argwhere(~agree)[0])
    count = np.count_nonzero(~agree)
    return f"{count} of {agree.size} differ; at {at} expected {expected[at]!r}, got {actual[at]!r}"
