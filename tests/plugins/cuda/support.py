import math

import ml_dtypes
import numpy as np

from ortcore.testing import make_model, open_session

CUDA, NUMPY = "CUDAExecutionProvider", "NumPyExecutionProvider"
F16, BF16, F32, F64 = map(np.dtype, (np.float16, ml_dtypes.bfloat16, np.float32, np.float64))
# A few units in the last place, relative to the largest expected value.
TOLERANCES = {F16: 2e-3, BF16: 1.6e-2, F32: 2e-6, F64: 1e-13}

erf = np.vectorize(math.erf, otypes=[float])


def random(*shape, dtype=F32, seed=None):
    seed = [*shape, 1] if seed is None else seed
    return np.asarray(np.random.default_rng(seed).standard_normal(shape)).astype(dtype)


def wide(*arrays):
    return [array.astype(np.float64) for array in arrays]


def session_for(nodes, feed, outputs=None, constants=None, *, opset=23, **options):
    """A strict session whose inputs have the feed's types and ranks, but no fixed sizes."""
    inputs = {name: (array.dtype, [None] * array.ndim) for name, array in feed.items()}
    model = make_model(nodes, inputs, outputs, constants, opset=opset)
    return open_session(model, [(CUDA, options)], strict=True)


def run(nodes, feed, outputs=None, constants=None, **options):
    return session_for(nodes, feed, outputs, constants, **options).run(None, feed)


def assert_near(actual, exact, dtype=F32, tolerance=None):
    """`actual` is of `dtype`, and as close to a float64 result as that type allows."""
    exact = np.asarray(exact)
    assert (actual.dtype, actual.shape) == (dtype, exact.shape)
    bound = (tolerance or TOLERANCES[dtype]) * np.abs(exact[np.isfinite(exact)]).max(initial=0)
    np.testing.assert_allclose(actual.astype(np.float64), exact, rtol=0, atol=bound)


def launches(machine):
    """What ran on the double since the last look, apart from copies and waits."""
    counts = machine.counts()
    return {k: n for k, n in counts.items() if k not in ("upload", "download", "wait", "search")}


def assert_launched(machine, expected):
    if machine is not None:
        assert launches(machine) == expected


def softmax(x, axis=-1):
    powers = np.exp(x - x.max(axis, keepdims=True))
    return powers / powers.sum(axis, keepdims=True)


def layer_norm(x, gamma, beta, epsilon=1e-5):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(
        x.var(-1, keepdims=True) + epsilon
    ) * gamma + beta


def gelu(x, approximate="none"):
    if approximate == "none":
        return x / 2 * (1 + erf(x / math.sqrt(2)))
    return x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
