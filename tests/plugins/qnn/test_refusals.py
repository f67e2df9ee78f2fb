"""A node that QNN cannot compute is refused with a reason. A bug in a builder is no refusal."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from ortcore import errors
from ortcore.testing import make_model
from ortcore_qnn.lowering import algebra
from tests.plugins.qnn.support import answer, open_qnn, parse, quietly, random, reasons

f, i = np.float32, np.int64
FEED = {"x": random(1, 2, 4, 4)}
CONSTANTS = {
    **{"two": f([1, 2]), "three": f([1, 2, 3]), "filter": random(2, 2, 3, 3)},
    **{"zero": i(0), "first": i([0]), "sizes": i([1, 2, 8, 8]), "box": f([[0, 0, 2, 2]])},
}


@pytest.mark.parametrize("bug", [TypeError, IndexError, KeyError, ValueError, ZeroDivisionError])
def test_a_bug_in_a_builder_surfaces(monkeypatch, bug):
    def broken(*given, **more):
        raise bug("a slip")

    monkeypatch.setattr(algebra, "unary", broken)
    with pytest.raises(bug, match="a slip"):
        open_qnn(make_model(parse("y = Relu x"), FEED))


@pytest.mark.parametrize(
    ("text", "opset", "reason"),
    [
        ("Gelu x approximate='fast'", 21, "'fast' is unknown"),
        ("LpNormalization x p=3", 21, "p=3 is unknown"),
        ("Resize x _ _ sizes nearest_mode='odd'", 21, "'odd' is unknown"),
        ("Squeeze x axes=[4]", 11, "out of range"),
        ("Unsqueeze x axes=[5]", 7, "out of range"),
        ("ScatterND x zero x", 21, "do not fit"),
        ("Conv x filter three", 21, "one entry for each channel"),
        ("InstanceNormalization x three three", 21, "one entry for each channel"),
        ("PRelu x three", 21, "does not broadcast"),
        ("LRN x size=-1", 21, "odd size"),
        ("RoiAlign x box first spatial_scale=0.0", 21, "not positive"),
    ],
)
def test_a_malformed_node_is_refused(text, opset, reason):
    model = make_model(parse(f"y = {text}"), FEED, None, CONSTANTS, opset=opset)
    with pytest.raises(errors.Fail, match=reason):
        open_qnn(model, strict=True)


@pytest.mark.parametrize(
    ("text", "x", "exact", "reason"),
    [
        ("Celu x alpha=-0.5", f([4, -1]), [4, -0.5 * np.expm1(2)], "positive alpha"),
        ("Shrink x", np.uint64([0, 3]), [0, 3], "lacks these types"),
        ("Pow x high", f([1.0001]), [np.float64(f(1.0001)) ** 1000], "magnify"),
    ],
)
def test_a_form_that_would_go_wrong_is_left_to_the_next_provider(text, x, exact, reason):
    model = make_model(parse(f"y = {text}"), {"x": x}, None, CONSTANTS | {"high": f(1000)})
    session = quietly(open_qnn, model)
    (actual,) = session.run(None, {"x": x})
    assert actual.shape == np.shape(exact)
    assert_allclose(actual, exact, rtol=1e-5)
    assert reason in reasons(session)


def test_a_scalar_whose_shape_onnx_does_not_infer_stays_a_scalar():
    feed = {"x": i([7])}
    model = make_model(parse("y = GatherND x first"), feed, None, CONSTANTS, opset=12)
    (actual,) = quietly(open_qnn, model).run(None, feed)
    assert actual.tolist() == 7


def test_a_long_running_sum_of_floats_is_refused():
    with pytest.raises(errors.Fail, match="at most 1024"):
        answer("y = CumSum x zero", {"x": np.ones(5000, f)}, CONSTANTS)
