import ml_dtypes
import numpy as np
import pytest
from onnx.helper import make_node

from ortcore.testing import make_model, open_session
from tests.plugins.native.support import (
    NUMPY,
    assert_same_bits,
    random,
    run,
    run_every_way,
    session,
)

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
STEPS, BATCH = 5, 8


def operands(op, hidden, dtype=np.float32):
    """Every input of a bidirectional layer."""
    rows = GATES[op] * hidden
    given = {
        "x": random(STEPS, BATCH, 7),
        "w": random(2, rows, 7) / 3,
        "r": random(2, rows, hidden) / hidden**0.5,
        "b": random(2, 2 * rows),
        "lengths": np.array([5, 0, 3, 5, 1, 2, 5, 4], np.int32),
        "h": random(2, BATCH, hidden),
    }
    if op == "LSTM":
        given |= {"c": random(2, BATCH, hidden, seed=1), "p": random(2, 3 * hidden, seed=1)}
    return {name: a if name == "lengths" else a.astype(dtype) for name, a in given.items()}


def layer(op, given, fixed=("w", "r", "b", "p"), **attributes):
    outputs = ["y", "last_h", "last_c"][: 2 + (op == "LSTM")]
    attributes = {"direction": "bidirectional", "hidden_size": given["r"].shape[2], **attributes}
    node = make_node(op, list(given), outputs, **attributes)
    feed = {name: a for name, a in given.items() if name not in fixed}
    inputs = {name: (a.dtype, [None] * a.ndim) for name, a in feed.items()}
    constants = {name: a for name, a in given.items() if name in fixed}
    return make_model([node], inputs, outputs, constants), feed


def assert_near_float64(outputs, op, given, tolerance, **attributes):
    wide = {name: a if name == "lengths" else a.astype(np.float64) for name, a in given.items()}
    model, feed = layer(op, wide, **attributes)
    for actual, expected in zip(outputs, open_session(model, [NUMPY]).run(None, feed), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(("op", "hidden"), [("LSTM", 270), ("GRU", 37)])
def test_a_sequence_has_the_same_bits_in_any_batch_and_from_any_weights(op, hidden):
    given = operands(op, hidden)
    model, feed = layer(op, given)
    y, *last = run_every_way(model, feed)
    assert_near_float64([y, *last], op, given, 1e-5)
    assert_same_bits(run(*layer(op, given, fixed=())), [y, *last])
    opened = session(model)
    for rows in (slice(0), slice(2, 3), slice(1, 4)):
        part = {name: a[rows] if a.ndim == 1 else a[:, rows] for name, a in feed.items()}
        assert_same_bits(opened.run(None, part), [y[:, :, rows], *(a[:, rows] for a in last)])


@pytest.mark.parametrize(
    ("op", "attributes"),
    [
        ("RNN", {"activations": ["LeakyRelu", "ScaledTanh"], "activation_alpha": [0.5, 2.0]}),
        ("GRU", {"linear_before_reset": 1, "clip": 0.75}),
        ("LSTM", {"input_forget": 1, "activations": ["HardSigmoid", "Elu", "Softsign"] * 2}),
    ],
)
def test_attributes(op, attributes):
    given = operands(op, 19)
    assert_near_float64(run(*layer(op, given, **attributes)), op, given, 1e-5, **attributes)


def test_the_batch_may_come_first():
    given = operands("GRU", 5)
    y, last = run(*layer("GRU", given))
    turned = given | {name: given[name].swapaxes(0, 1).copy() for name in "xh"}
    expected = [y.transpose(2, 0, 1, 3), last.swapaxes(0, 1)]
    assert_same_bits(run(*layer("GRU", turned, layout=1)), expected)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float16, 1e-3), (np.float64, 1e-13)])
def test_other_types(dtype, tolerance):
    given = operands("RNN", 21, dtype)
    assert_near_float64(run(*layer("RNN", given)), "RNN", given, tolerance)


def test_weights_held_in_16_bits_change_nothing():
    given = operands("RNN", 70)
    given["r"] = given["r"].astype(ml_dtypes.bfloat16).astype(np.float32)
    assert_same_bits(run(*layer("RNN", given)), run(*layer("RNN", given, fixed=())))


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"lengths": np.full(BATCH, STEPS + 1, np.int32)}, "out of range"),
        ({"lengths": np.full(BATCH, -1, np.int32)}, "out of range"),
        ({"lengths": np.ones(BATCH - 1, np.int32)}, "sequence_lens"),
        ({"h": random(2, BATCH, 4)}, "initial"),
    ],
)
def test_operands_that_do_not_fit_are_an_error(change, reason):
    model, feed = layer("GRU", operands("GRU", 5))
    with pytest.raises(Exception, match=reason):
        run(model, feed | change)


@pytest.mark.parametrize("op", ["LSTM", "GRU"])
def test_threads_share_the_steps_of_few_sequences_and_the_batch_of_many(op):
    rows, hidden = GATES[op] * 270, 270
    given = {"x": random(STEPS, 53, 7), "w": random(1, rows, 7), "r": random(1, rows, hidden) / 16}
    model, feed = layer(op, given, direction="forward")
    y, *last = run(model, feed, num_of_threads=1)
    assert_near_float64([y, *last], op, given, 1e-5, direction="forward")
    opened = session(model, num_of_threads=3)
    for batch in (0, 1, 4, 17, 53):
        assert_same_bits(opened.run(None, {"x": given["x"][:, :batch]})[:1], [y[:, :, :batch]])
