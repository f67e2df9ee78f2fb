"""At default settings, the bits of an answer depend on the input alone."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.plugins.openvino.support import Nodes, floats, session_for, settle


def text():
    """Attention and a dynamically quantized layer, which magnifies any change of rounding."""
    g = Nodes()
    q, k, v = (g.MatMul("x", floats(256, 256, seed=seed) / 16) for seed in range(3))
    mixed = g.MatMul(g.Softmax(g.MatMul(q, g.Transpose(k, perm=[0, 1, 3, 2]))), v)
    codes, scale, zero = g.DynamicQuantizeLinear(mixed, outputs=3)
    weights = np.random.default_rng(0).integers(-127, 128, (256, 256), np.int8)
    g.Mul(g.Cast(g.MatMulInteger(codes, weights, zero), to=1), g.Mul(scale, 0.01))
    return g.model({"x": (np.float32, [1, 1, None, 256])}), lambda n: floats(1, 1, n, 256)


def image():
    g, w = Nodes(), floats(256, 256, 3, 3, seed=1) / 48
    g.Conv(g.Relu(g.Conv("x", w, pads=[1] * 4)), w)
    return g.model({"x": (np.float32, [1, 256, None, 14])}), lambda n: floats(1, 256, n + 2, 14)


@pytest.fixture(params=[text, image])
def case(request):
    """The model, and a function that gives a session's bits for an input of some length."""
    model, make = request.param()
    return model, lambda session, length: session.run(None, {"x": make(length)})[0].tobytes()


def test_on_every_call_whatever_came_before(case):
    model, bits = case
    session, expected = session_for(model), bits(session_for(model), 20)
    with np.errstate(all="ignore"):
        for length in (1, 64, *[20] * 6):
            bits(session, length)
            settle(session)
            assert bits(session, 20) == expected


def test_after_calls_with_nan():
    model, make = image()
    session, x = session_for(model), make(12)
    (expected,) = session.run(None, {"x": x})
    for _ in range(10):
        session.run(None, {"x": x * np.nan})
    assert session.run(None, {"x": x})[0].tobytes() == expected.tobytes()


def test_among_threads(case):
    model, bits = case
    session, lengths = session_for(model), [5, 20, 33] * 10
    expected = {length: bits(session, length) for length in set(lengths)}
    with ThreadPoolExecutor(4) as pool:
        for _ in range(2):
            assert all(pool.map(lambda length: bits(session, length) == expected[length], lengths))
            settle(session)


def test_with_a_cold_or_a_warm_cache(case, tmp_path):
    model, bits = case
    expected = bits(session_for(model), 20)
    assert all(bits(session_for(model, cache_dir=tmp_path), 20) == expected for _ in range(2))
