"""Whether ortcore gives an exported model's expected outputs, every time and with no fallback."""

import copy
import math
import warnings

import numpy as np

import ortcore
from tests.zoo import store
from tests.zoo.case import Verdict

TOLERANCE = 1e-4
ROUNDS = 8  # Enough calls for a provider that adapts to a recurring shape to do so.


def judge(folder, providers):
    samples = store.load_samples(folder)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ortcore.FallbackWarning)
        session = ortcore.InferenceSession(folder / store.MODEL, providers=providers)
        rounds = [
            [copy.deepcopy(session.run(None, sample.feed)) for sample in samples]
            for _ in range(ROUNDS)
        ]
    names = [output.name for output in session.get_outputs()]
    verdicts = [
        *_check_values(names, samples, rounds[0]),
        *_check_repeats(samples, rounds),
        *(
            Verdict("fallback", str(warning.message))
            for warning in caught
            if issubclass(warning.category, ortcore.FallbackWarning)
        ),
    ]
    return max(verdicts, key=lambda verdict: verdict.failed, default=Verdict("passed"))


def _check_values(names, samples, answers):
    for sample, outputs in zip(samples, answers):
        for name, ours, peer, original in zip(
            names, outputs, sample.peer, sample.original, strict=True
        ):
            if relative_error(ours, peer) >= TOLERANCE:
                status, detail = _settle(ours, peer, original)
                yield Verdict(status, f"{name} at {sample.label}: {detail}")


def _settle(ours, peer, original):
    """An output that is not ONNX Runtime's is right only if it is the library's in float64."""
    if _layout(ours) != _layout(peer):
        return "wrong", f"{_layout(ours)} in place of {_layout(peer)}"
    ours, peer = _array(ours), _array(peer)
    if ours.dtype.kind != "f":
        detail = f"{np.sum(ours != peer)} of {ours.size} differ from ONNX Runtime's"
    else:
        detail = f"{_error(ours, peer):.1e} from ONNX Runtime"
        if original is not None:
            detail += f" (from float64: ours {_error(ours, original):.1e}"
            detail += f", theirs {_error(peer, original):.1e})"
    is_right = original is not None and _error(ours, original) < TOLERANCE
    return "settled" if is_right else "wrong", detail


def _check_repeats(samples, rounds):
    for number, answers in enumerate(rounds[1:], 2):
        for sample, first, later in zip(samples, rounds[0], answers):
            if list(map(_bits, first)) != list(map(_bits, later)):
                error = max(map(relative_error, later, first))
                yield Verdict("drifted", f"call {number} at {sample.label} moved by {error:.1e}")


def relative_error(actual, expected):
    """The largest difference over the largest value. Infinite where they must be equal and are not.

    That is in type, shape, labels, integers, NaN and infinities.
    """
    if _layout(actual) != _layout(expected):
        return math.inf
    return _error(_array(actual), _array(expected))


def _error(actual, expected):
    if actual.size != expected.size:
        return math.inf
    actual, expected = actual.ravel(), expected.ravel()
    if actual.dtype.kind != "f":
        return 0.0 if np.array_equal(actual, expected) else math.inf
    # Masked scores are near the lowest float, and would hide any error in the others.
    ordinary = np.abs(expected) < 1e30
    if not np.allclose(actual[~ordinary], expected[~ordinary], TOLERANCE, equal_nan=True):
        return math.inf
    actual, expected = actual[ordinary].astype(float), expected[ordinary].astype(float)
    difference = np.abs(actual - expected).max(initial=0)
    scale = np.abs(expected).max(initial=1e-30)
    return math.inf if np.isnan(difference) else float(difference / scale)


def _array(value):
    """A classifier's probabilities are a list of dicts, which becomes a row for each dict."""
    if isinstance(value, list):
        return np.array([[row[key] for key in sorted(row)] for row in value])
    return value


def _layout(value):
    if isinstance(value, list):
        return f"{len(value)} dicts of {sorted({tuple(sorted(row)) for row in value})}"
    return f"{value.dtype}{list(value.shape)}"


def _bits(value):
    array = _array(value)
    return _layout(value), array.tolist() if array.dtype == object else array.tobytes()
