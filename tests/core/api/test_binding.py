"""OrtValue and IOBinding, on the host and on a device made of NumPy arrays."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from numpy.testing import assert_array_equal

import ortcore
from ortcore import InferenceSession, OrtValue
from tests.core.api.support import NUMPY, W, X, matmul, parse
from tests.core.fakes import FullDevice, InPlace, count, fake


@pytest.fixture
def device(install):
    return install(fake(FullDevice))


@pytest.fixture(params=["cpu", "fake"])
def place(request, device):
    """A device's name, and the providers that compute there."""
    return request.param, [NUMPY] if request.param == "cpu" else [device, NUMPY]


def test_a_value_shares_a_contiguous_array_and_copies_others():
    array = X.copy()
    value = OrtValue.ortvalue_from_numpy(array)
    assert (value.shape(), value.data_type(), value.element_type()) == ([3, 4], "tensor(float)", 1)
    assert (value.data_ptr(), value.tensor_size_in_bytes()) == (array.ctypes.data, 48)
    value.update_inplace(-X)
    assert_array_equal(array, -X)
    for odd in (X.T, X.astype(">f4"), np.array(2, np.float32)):
        copied = np.asarray(OrtValue.ortvalue_from_numpy(odd))
        assert copied.flags.c_contiguous and copied.dtype.isnative and copied.shape == odd.shape
        assert_array_equal(copied, odd)


@pytest.mark.parametrize("wrong", [X[:2], X.astype(np.int32)])
def test_an_update_must_fit(wrong):
    with pytest.raises(RuntimeError, match="does not match"):
        OrtValue.ortvalue_from_numpy(X.copy()).update_inplace(wrong)


def test_bits_may_be_read_as_another_type():
    bits = X.astype(ml_dtypes.bfloat16).view(np.uint16)
    value = OrtValue.ortvalue_from_numpy_with_onnx_type(bits, onnx.TensorProto.BFLOAT16)
    model = parse("g (bfloat16[3, 4] x) => (float[3, 4] y) { y = Cast <to = 1> (x) }")
    assert_array_equal(InferenceSession(model, providers=[NUMPY]).run(None, {"x": value})[0], X)


@pytest.mark.parametrize("as_capsule", [False, True])
def test_dlpack_shares_memory_both_ways(as_capsule):
    array = X.copy()
    value = OrtValue.from_dlpack(array.__dlpack__() if as_capsule else array)
    value.update_inplace(2 * X)
    assert_array_equal(array, 2 * X)
    assert np.shares_memory(np.from_dlpack(value), array)
    del array
    assert_array_equal(value.numpy(), 2 * X)


def test_an_unknown_device_is_named():
    with pytest.raises(RuntimeError, match="abacus:1"):
        OrtValue.ortvalue_from_numpy(X, "abacus", 1)


def test_values_of_every_kind_go_from_one_session_to_the_next():
    split = parse(
        "g (float[n, 4] x) => (seq(float[4]) s) { s = SplitToSequence <keepdims = 0> (x) }"
    )
    join = parse("g (seq(float[4]) s) => (float[n] y) { y = ConcatFromSequence <axis = 0> (s) }")
    first, second = (InferenceSession(model, providers=[NUMPY]) for model in (split, join))
    (rows,) = first.run_with_ort_values(None, {"x": OrtValue.ortvalue_from_numpy(X)})
    assert rows.is_tensor_sequence() and not rows.is_tensor()
    assert rows.data_type() == "seq(tensor(float))"
    assert_array_equal(second.run_with_ort_values(["y"], {"s": rows})[0].numpy(), X.ravel())


def test_buffers_are_read_and_written_at_each_run(place):
    kind, providers = place
    session = InferenceSession(matmul(), providers=providers)
    x = OrtValue.ortvalue_from_numpy(X.copy(), kind)
    y = OrtValue.ortvalue_from_shape_and_type([3, 2], np.float32, kind)
    binding = session.io_binding()
    binding.bind_input("x", kind, 0, onnx.TensorProto.FLOAT, [3, 4], x.data_ptr())
    binding.bind_output("y", kind, 0, np.float32, [3, 2], y.data_ptr())
    for factor in (1, 2):
        x.update_inplace(factor * X)
        session.run_with_iobinding(binding)
        assert_array_equal(y.numpy(), factor * X @ W)
    (copied,) = binding.copy_outputs_to_cpu()
    copied[...] = 0
    assert_array_equal(y.numpy(), 2 * X @ W)


def test_state_stays_on_its_device_from_run_to_run(device):
    model = parse("g (float[n, 4] x) => (float[n, 4] y) { y = Add(x, x) }")
    session = InferenceSession(model, providers=[device, NUMPY])
    binding, states = session.io_binding(), [OrtValue.ortvalue_from_numpy(X, "fake")]
    binding.bind_output("y", "fake")
    for _ in range(3):
        binding.bind_ortvalue_input("x", states[-1])
        session.run_with_iobinding(binding)
        states += binding.get_outputs()
    assert (count(device, "upload"), count(device, "download")) == (1, 0)
    assert [state.device_name() for state in states] == ["fake"] * 4
    assert_array_equal([state.numpy() for state in states], [X, 2 * X, 4 * X, 8 * X])


def test_a_session_without_the_device_still_takes_and_fills_its_values(device):
    session = InferenceSession(matmul(), providers=[NUMPY])
    binding = session.io_binding()
    binding.bind_ortvalue_input("x", OrtValue.ortvalue_from_numpy(X, "fake"))
    binding.bind_output("y", "fake")
    session.run_with_iobinding(binding)
    assert binding.get_outputs()[0].device_name() == "fake"
    assert_array_equal(binding.copy_outputs_to_cpu()[0], X @ W)


def test_outputs_may_overwrite_the_inputs_that_they_are_views_of(place):
    kind, providers = place
    model = parse("""swap (float[2] a, float[2] b) => (float[2] c, float[2] d, float[2] e) {
        c = Identity(b) d = Identity(a) e = Identity(a) }""")
    session = InferenceSession(model, providers=providers)
    a, b = (OrtValue.ortvalue_from_numpy(np.float32(pair), kind) for pair in ([1, 2], [3, 4]))
    binding = session.io_binding()
    for read, written, value in (("a", "c", a), ("b", "d", b)):
        binding.bind_ortvalue_input(read, value)
        binding.bind_ortvalue_output(written, value)
    binding.bind_output("e", kind)
    session.run_with_iobinding(binding)
    assert [out.tolist() for out in binding.copy_outputs_to_cpu()] == [[3, 4], [1, 2], [1, 2]]


def test_an_empty_tensor_needs_no_address():
    session = InferenceSession(matmul(), providers=[NUMPY])
    binding = session.io_binding()
    binding.bind_input("x", "cpu", 0, np.float32, [0, 4], 0)
    binding.bind_output("y", "cpu", 0, np.float32, [0, 2], 0)
    session.run_with_iobinding(binding)
    assert binding.get_outputs()[0].shape() == [0, 2]
    with pytest.raises(RuntimeError, match="null"):
        binding.bind_input("x", "cpu", 0, np.float32, [1, 4], 0)


@pytest.mark.parametrize(("shape", "dtype"), [((1, 2), np.float32), ((3, 2), np.float64)])
def test_a_buffer_that_does_not_fit_is_left_alone(shape, dtype):
    session, buffer = InferenceSession(matmul(), providers=[NUMPY]), np.full(shape, 9, dtype)
    binding = session.io_binding()
    binding.bind_cpu_input("x", X)
    binding.bind_output("y", "cpu", 0, dtype, shape, buffer.ctypes.data)
    with pytest.raises(RuntimeError, match="bound to a buffer"):
        session.run_with_iobinding(binding)
    assert (buffer == 9).all()


def test_copy_tensors_crosses_devices(device):
    there, back = (OrtValue.ortvalue_from_shape_and_type([3, 4], 1, k) for k in ("fake", "cpu"))
    ortcore.copy_tensors([OrtValue.ortvalue_from_numpy(X), there], [there, back])
    assert_array_equal(back.numpy(), X)


def run_bound(session, inputs, outputs):
    binding = session.io_binding()
    for name, array in inputs.items():
        binding.bind_input(name, "cpu", 0, array.dtype, array.shape, array.ctypes.data)
    for name, array in outputs.items():
        binding.bind_output(name, "cpu", 0, array.dtype, array.shape, array.ctypes.data)
    session.run_with_iobinding(binding)


TWO_STEPS = """g (float[3, 4] x, float[3, 4] z) => (float[3, 4] y, float[3, 4] w) {{
    y = Neg(x) n = Abs(y) w = Add(n, {}) }}"""


@pytest.mark.parametrize(
    ("exclude", "added", "bound", "filled"),
    [
        ("", "z", {"y": "x", "w": "free"}, [False, True]),
        ("", "x", {"y": "x"}, [True]),
        ("Abs", "z", {"y": "x"}, [True]),
        # A later partition still needs the input.
        ("Abs", "x", {"y": "x"}, []),
        ("Abs", "z", {"y": "z"}, []),
        # Two partitions cannot promise that both buffers fit.
        ("Abs", "z", {"y": "x", "w": "free"}, []),
    ],
)
def test_a_provider_gets_the_buffers_only_where_it_may_fill_them(exclude, added, bound, filled):
    provider = fake(InPlace)
    model = parse(TWO_STEPS.format(added))
    session = InferenceSession(model, providers=[(provider, {"exclude_ops": exclude}), NUMPY])
    arrays = {"x": X.copy(), "z": 2 * X, "free": 0 * X}
    expected = {"y": -X, "w": np.abs(X) + arrays[added]}
    buffers = {name: arrays[which] for name, which in bound.items()}
    run_bound(session, {name: arrays[name] for name in "xz"}, buffers)
    assert_array_equal([*buffers.values()], [expected[name] for name in buffers])
    assert sorted(is_input for event, is_input in provider.events if event == "filled") == filled


def test_a_buffer_that_is_fed_twice_is_not_handed_over():
    provider, x = fake(InPlace), X.copy()
    session = InferenceSession(parse(TWO_STEPS.format("z")), providers=[provider])
    run_bound(session, {"x": x, "z": x}, {"w": x})
    assert_array_equal(x, np.abs(X) + X)
    assert not count(provider, "filled")


def test_a_provider_gets_no_buffer_of_another_device(device):
    provider = fake(InPlace)
    providers = [(device, {"exclude_ops": "Add"}), provider]
    session = InferenceSession(parse(TWO_STEPS.format("z")), providers=providers)
    binding, w = session.io_binding(), OrtValue.ortvalue_from_numpy(X, "fake")
    binding.bind_cpu_input("x", X)
    binding.bind_cpu_input("z", X)
    binding.bind_ortvalue_output("w", w)
    session.run_with_iobinding(binding)
    assert_array_equal(w.numpy(), np.abs(X) + X)
    assert not count(provider, "filled")
