"""An overflow inside a partition either changes nothing or declines the call."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from ortcore.plugin import FallbackWarning
from ortcore.testing import assert_close, make_model
from tests.plugins.qnn.oracle import cpu_outputs
from tests.plugins.qnn.support import answer, open_qnn, parse, quietly, random

f = np.float32
CONSTANTS = {
    **{"big": f(1000), "small": f(0.01), "low": f(-5), "high": f(5), "axis": -1},
    "matrix": 100 * np.eye(11, dtype=f),
    "filter": 100 * np.eye(40, dtype=f)[..., None, None],
}


def model_of(text, feed):
    nodes = parse(text)
    read = {name for node in nodes for name in node.input}
    return make_model(nodes, feed, None, {k: v for k, v in CONSTANTS.items() if k in read})


def image(outlier):
    x = random(1, 40, 13, 11, scale=0.01)
    x[0, 30, 7, 5:7] = outlier, 2 * outlier
    return {"x": x}


@pytest.mark.parametrize(
    "text",
    [
        "p = Mul x big; y = Div p big",
        "p = Div x small; y = Mul p small",
        "p = Conv x filter; y = Mul p small",
        "p = MatMul x matrix; y = Mul p small",
        "p = Mul x big; q = Abs p; t = Transpose q; y = ReduceMean t",
        "p = Mul x big; q = MatMul x matrix; d = Sub p q; y = Tanh d",
        "p = Mul x big; q = Abs p; y = Greater q big",
        "p = Mul x big; q = Abs p; r = ReduceMax q; y = ArgMax r",
        "p = CumSum x axis; y = Mul p small",
    ],
)
@pytest.mark.parametrize("outlier", [30000, -30000])
def test_an_overflow_that_later_arithmetic_hides_declines_the_call(text, outlier):
    model = model_of(text, image(0))
    session = open_qnn(model)
    assert_close(quietly(session.run, None, image(0)), cpu_outputs(model, image(0)), 1e-2, 1e-2)
    with pytest.warns(FallbackWarning, match="overflows float16"):
        actual = session.run(None, image(outlier))
    assert_close(actual, cpu_outputs(model, image(outlier)), 1e-4, 1e-4)


@pytest.mark.parametrize("outlier", [30000, -30000])
@pytest.mark.parametrize(
    "reader",
    [
        "y = Tanh p",
        "y = Sigmoid p",
        "y = Atan p",
        "y = Clip p low high",
        "r = Relu p; y = Min r high",
    ],
)
def test_a_reader_that_saturates_anyway_keeps_the_call(reader, outlier):
    feed = image(outlier)
    model = model_of(f"p = Conv x filter; {reader}", feed)
    assert_close(open_qnn(model, strict=True).run(None, feed), cpu_outputs(model, feed), 1e-2, 1e-2)


@pytest.mark.parametrize("masking", ["m = Mul flags lowest", "m = Identity given"])
def test_float16s_lowest_value_serves_as_a_mask(masking):
    x, flags, lowest = f([[1, -300, 2, 3]]), f([[0, 1, 0, 1]]), f(np.finfo(np.float16).min)
    feed = {"x": x, "flags": flags, "given": flags * lowest}
    actual = answer(f"{masking}; s = Add x m; y = Softmax s", feed, {"lowest": lowest})
    assert_allclose(actual, [[1 / (1 + np.e), 0, 1 / (1 + 1 / np.e), 0]], atol=2e-3)


def test_a_score_that_would_lift_a_mask_declines_the_call():
    nodes = parse("s = Add x mask; y = Softmax s")
    feed = {"x": f([[0, 32768]])}
    session = open_qnn(make_model(nodes, feed, None, {"mask": f([0, -np.inf])}))
    with pytest.warns(FallbackWarning, match="adds a large value to a mask"):
        assert session.run(None, feed)[0].tolist() == [[1, 0]]


def test_a_scattered_total_that_overflows_on_the_way_declines_the_call():
    nodes = parse("s = ScatterND x at updates reduction='add'; y = Tanh s")
    feed = {"x": f([0, 1]), "updates": f([6e4] * 3 + [-6e4] * 4)}
    session = open_qnn(make_model(nodes, feed, None, {"at": [[0]] * 7}))
    with pytest.warns(FallbackWarning, match="overflows float16"):
        assert_allclose(session.run(None, feed)[0], np.tanh([-6e4, 1]), rtol=1e-6)
