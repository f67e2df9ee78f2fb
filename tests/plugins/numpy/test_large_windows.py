"""Windows that lie mostly in padding cost what the data does, and give the defined answers."""

import itertools
import math
import tracemalloc

import numpy as np
import onnxruntime
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from onnx.helper import make_node

from ortcore.testing import make_model
from tests.plugins.numpy.one_node import run, session_of

F, HUGE = np.float32, 2**40


def whole(rng, *shape):
    """Sums of these are exact, and maxima tie."""
    return rng.integers(-3, 4, shape).astype(F)


def geometry(rng):
    """An image's shape, and attributes under which most windows reach far past it."""
    rank = int(rng.integers(1, 4))
    image, kernel = rng.integers(1, 7, rank), rng.integers(1, [30, 12, 5][rank - 1], rank)
    scale = rng.choice([1, 1, 30, HUGE], rank)
    dilations = rng.integers(1, 5, rank) * rng.choice([np.ones(rank, int), scale])
    extents = (kernel - 1) * dilations + 1
    strides = np.maximum(rng.integers(1, 5, rank), scale * rng.integers(1, 4, rank))
    before = rng.integers(0, kernel) * dilations + rng.integers(0, 3, rank) * strides
    after = np.maximum(extents - image - before, 0) + rng.integers(0, 9, rank) * strides
    given = {"kernel_shape": kernel, "strides": strides, "dilations": dilations}
    given["pads"] = np.concatenate([before, after])
    output = (image + before + after - extents) // strides + 1
    return image.tolist(), output.tolist(), {name: v.tolist() for name, v in given.items()}


def reads(image, output, kernel_shape, strides, dilations, pads):
    """Each tap, output and pixel that the definition connects, with taps in row-major order."""
    axes = [
        [(t, j, i) for t in range(k) for j in range(m) if 0 <= (i := j * s + t * d - b) < n]
        for n, m, k, s, d, b in zip(image, output, kernel_shape, strides, dilations, pads)
    ]
    return sorted(tuple(zip(*chosen)) for chosen in itertools.product(*axes))


@pytest.mark.parametrize("seed", range(60))
def test_pools(seed):
    image, output, given = geometry(rng := np.random.default_rng(seed))
    x = whole(rng, 1, 2, *image)
    sums, squares, counts = (np.zeros((1, 2, *output)) for _ in range(3))
    maxima, places = np.full(sums.shape, -np.inf), np.zeros(sums.shape, int)
    numbers = np.arange(x.size).reshape(x.shape)
    for _, j, i in reads(image, output, **given):
        j, i = (..., *j), (..., *i)
        sums[j], squares[j], counts[j] = sums[j] + x[i], squares[j] + x[i] ** 2, counts[j] + 1
        places[j] = np.where(x[i] > maxima[j], numbers[i], places[j])
        maxima[j] = np.maximum(maxima[j], x[i])
    y, indices = run("MaxPool", x, outputs=2, **given)
    assert_array_equal(y, maxima)
    assert_array_equal(indices[counts > 0], places[counts > 0])
    assert_allclose(run("LpPool", x, **given), np.sqrt(squares), 1e-6)
    with np.errstate(invalid="ignore"):
        assert_allclose(run("AveragePool", x, **given), sums / counts, 1e-6)
    with_pads = run("AveragePool", x, count_include_pad=1, **given)
    assert_allclose(with_pads, sums / math.prod(given["kernel_shape"]), 1e-6)


@pytest.mark.parametrize("seed", range(60))
def test_convolutions(seed):
    image, output, given = geometry(rng := np.random.default_rng(seed))
    kernel, rank = given["kernel_shape"], len(image)
    x, w, z = whole(rng, 2, 4, *image), whole(rng, 6, 2, *kernel), whole(rng, 2, 6, *output)
    columns = whole(rng, 2, 4, *kernel, *output)
    y, spread, folded = np.zeros(z.shape), np.zeros(x.shape), np.zeros(x.shape)
    for t, j, i in reads(image, output, **given):
        matrix = np.zeros((6, 4))
        matrix[:3, :2], matrix[3:, 2:] = np.split(w[..., *t], 2)
        y[..., *j] += x[..., *i] @ matrix.T
        spread[..., *i] += z[..., *j] @ matrix
        folded[..., *i] += columns[..., *t, *j]
    assert_array_equal(run("Conv", x, w, group=2, **given), y)
    assert_array_equal(run("ConvInteger", np.int8(x), np.int8(w), group=2, **given), y)

    unused = [
        n + given["pads"][a] + given["pads"][rank + a] - (m - 1) * s - (k - 1) * d - 1
        for a, (n, m, k, s, d) in enumerate(
            zip(image, output, kernel, given["strides"], given["dilations"])
        )
    ]
    assert_array_equal(run("ConvTranspose", z, w, group=2, output_padding=unused, **given), spread)
    del given["kernel_shape"]
    columns = columns.reshape(2, -1, math.prod(output))
    assert_array_equal(run("Col2Im", columns, image, kernel, **given), folded)


def test_an_infinite_weight_on_the_padding_gives_nan():
    y = run("Conv", F([[[2]]]), F([[[np.inf, 1]], [[3, 1]]]), pads=[1, HUGE], strides=[HUGE])
    assert_array_equal(y, [[[np.nan, np.nan], [2, 0]]])
    y = run("Conv", F([[[2]]]), F([[[np.inf, 1]]]), pads=[0, HUGE], dilations=[HUGE])
    assert_array_equal(y, [[[np.inf]]])


def test_the_first_nan_is_a_long_windows_maximum():
    x = F([[[1, np.nan, 9, np.nan]]])
    y, indices = run("MaxPool", x, outputs=2, kernel_shape=[HUGE], pads=[0, HUGE - 1])
    assert_array_equal(y, [[[np.nan] * 4]])
    assert_array_equal(indices, [[[1, 1, 3, 3]]])


IMAGE = whole(np.random.default_rng(0), 1, 8, 7, 7)
# transformers' EfficientNet takes its number of channels for the size of its last pool.
EFFICIENTNET = {"kernel_shape": [1280] * 2, "strides": [1280] * 2, "ceil_mode": 1}
FAR = {"pads": [2**62 - 8] * 4, "strides": [2**62 - 8] * 2}
ONE = np.eye(8, dtype=F)[..., None, None]
PLANES = {"axis": (2, 3), "keepdims": True}


@pytest.mark.parametrize(
    ("op_type", "operands", "attributes", "expected"),
    [
        ("AveragePool", [], EFFICIENTNET, IMAGE.mean(**PLANES)),
        ("AveragePool", [], EFFICIENTNET | {"count_include_pad": 1}, IMAGE.mean(**PLANES)),
        ("MaxPool", [], EFFICIENTNET, IMAGE.max(**PLANES)),
        ("LpPool", [], EFFICIENTNET | {"p": 1}, abs(IMAGE).sum(**PLANES)),
        (
            "AveragePool",
            [],
            {"kernel_shape": [2**62] * 2, "auto_pad": "SAME_UPPER"},
            IMAGE.mean(**PLANES) + 0 * IMAGE,
        ),
        ("Conv", [ONE], FAR, np.pad(IMAGE[..., :1, :1], [(0, 0), (0, 0), (1, 1), (1, 1)])),
        ("Conv", [ONE], {"strides": [2**62] * 2, "dilations": [2**62] * 2}, IMAGE[..., :1, :1]),
        (
            "LRN",
            [],
            {"size": HUGE, "alpha": float(HUGE), "beta": 1.0},
            IMAGE / (1 + (IMAGE**2).sum(1)),
        ),
        ("RoiAlign", [F([[-300, -400, 500, 400]]), [0]], {}, None),
        ("RoiAlign", [F([[-400, -9, 300, 900]]), [0]], {"mode": "max", "output_width": 2}, None),
    ],
)
def test_memory_follows_the_data(op_type, operands, attributes, expected):
    session, feed = session_of(op_type, IMAGE, *operands, opset=21, **attributes)
    tracemalloc.start()
    try:
        (y,) = session.run(None, feed)
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()
    if expected is None:
        model = make_model([make_node(op_type, list(feed), ["y"], **attributes)], feed)
        (expected,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feed)
    assert_allclose(y, expected, 1e-5)
