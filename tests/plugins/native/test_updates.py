"""Outputs that are bound to the buffers of inputs."""

import tracemalloc

import numpy as np
import onnx.parser
import pytest

from ortcore import InferenceSession, OrtValue
from tests.plugins.native.support import assert_same_bits, random, run_every_way, session

SIDE = 301
SQUARE = f"float[{SIDE},{SIDE}]"
MOMENTUM = "m2 = Add(m, g) step = Mul(m2, rate) w2 = Sub(w, step)"


def model_of(body):
    return onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["": 21]>
        update ({SQUARE} w, {SQUARE} m, {SQUARE} g, float rate) => ({SQUARE} w2, {SQUARE} m2)
        {{ {body} }}""")


def feed():
    return {n: random(SIDE, SIDE, seed=ord(n)) for n in "wmg"} | {"rate": np.array(0.5, np.float32)}


def in_place(opened, arrays):
    """The outputs, and the bytes that the call took."""
    binding = opened.io_binding()
    for name, array in arrays.items():
        binding.bind_cpu_input(name, array)
    for name in "wm":
        binding.bind_ortvalue_output(f"{name}2", OrtValue.ortvalue_from_numpy(arrays[name]))
    tracemalloc.start()
    opened.run_with_iobinding(binding)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return [arrays["w"], arrays["m"]], peak


@pytest.mark.unguarded
def test_elementwise_updates_share_one_pass_and_copy_nothing():
    w, m, g, rate = feed().values()
    expected = [w - (m + g) * rate, m + g]
    assert_same_bits(run_every_way(model_of(MOMENTUM), feed()), expected)
    opened = session(model_of(MOMENTUM))
    outputs, peak = in_place(opened, feed())
    assert_same_bits(outputs, expected)
    assert peak < w.nbytes / 4
    assert any("share a pass" in note for note in opened.explain().partitions[0].notes)


@pytest.mark.unguarded
@pytest.mark.parametrize(
    "body",
    [
        "m2 = Add(m, g) w2 = Sub(w, m)",
        "t = Transpose(m) m2 = Add(m, t) w2 = Sub(w, m2)",
        "m2 = Add(m, g) t = Transpose(m2) w2 = Sub(w, t)",
        "m2 = Add(m, g) w2 = MatMul(w, m)",
        "m2 = Add(w, g) w2 = Sub(m, g)",
        "m2 = Add(m, g) w2 = Identity(m)",
        "a = Constant<value_ints=[0]>() r = Gather(m, a) m2 = Add(m, r) w2 = Add(w, r)",
        "a = Constant<value_ints=[0]>() b = Constant<value_ints=[1]>() r = Slice(m, a, b)"
        " m2 = Add(m, r) w2 = Add(w, r)",
    ],
)
def test_an_input_is_not_overwritten_while_it_is_needed(body):
    model = model_of(body)
    expected = InferenceSession(model, providers=["NumPyExecutionProvider"]).run(None, feed())
    outputs, _ = in_place(session(model), feed())
    np.testing.assert_allclose(outputs, expected, rtol=1e-5, atol=1e-4)
