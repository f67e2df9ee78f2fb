"""Corners of the API that libraries use, such as `capi`. Each test runs on ONNX Runtime too."""

import importlib

import numpy as np
import onnx
import pytest
from numpy.testing import assert_array_equal

import ortcore
from tests.core.api.support import CPU, W, X, matmul


@pytest.fixture(params=["ortcore", "onnxruntime"])
def runtime(request):
    return pytest.importorskip(request.param, reason="it shows that the test is right")


@pytest.fixture
def lower(runtime):
    return importlib.import_module(f"{runtime.__name__}.capi.onnxruntime_pybind11_state")


@pytest.fixture
def session(runtime):
    return runtime.InferenceSession(matmul().SerializeToString(), providers=[CPU])


def host(lower):
    return lower.OrtDevice(lower.OrtDevice.cpu(), lower.OrtDevice.default_memory(), 0)


@pytest.mark.parametrize("is_allocated", [False, True])
def test_run_with_ortvaluevector(runtime, lower, session, is_allocated):
    feeds, fetches, y = lower.OrtValueVector(), lower.OrtValueVector(), np.zeros((3, 2), "f")
    feeds.push_back(runtime.OrtValue.ortvalue_from_numpy(X)._get_c_value())
    if is_allocated:
        fetches.push_back(runtime.OrtValue.ortvalue_from_numpy(y)._get_c_value())
    options = runtime.RunOptions()
    session.run_with_ortvaluevector(options, ["x"], feeds, ["y"], fetches, [host(lower)])
    assert len(fetches) == 1 and fetches.element_type_at(0) == 1
    assert_array_equal(y if is_allocated else fetches[0].numpy(), X @ W)


def test_a_vector_shares_memory(lower):
    values, x = lower.OrtValueVector(), X.copy()
    values.push_back_batch([x], [x.ctypes.data], [x.dtype], [x.shape], [host(lower)])
    values.push_back(values.dlpack_at(0))
    assert (
        values.to_dlpacks(lambda c: lower.OrtValue.from_dlpack(c).data_ptr()) == [x.ctypes.data] * 2
    )
    assert_array_equal(values[1].numpy(), x)


def test_the_inner_session_and_its_binding(runtime, lower, session):
    x, device = lower.OrtValue.ortvalue_from_numpy(X, host(lower)), host(lower)
    binding = runtime.SessionIOBinding(session._sess)
    binding.bind_input("x", device, np.float32, X.shape, x.data_ptr())
    binding.bind_output("y", device)
    session._sess.run_with_iobinding(binding, None)
    direct = session._sess.run_with_ort_values({"x": x}, ["y"], runtime.RunOptions())
    for outputs in (binding.get_outputs(), direct):
        assert isinstance(outputs, lower.OrtValueVector)
        assert_array_equal(outputs[0].numpy(), X @ W)


@pytest.mark.parametrize(
    ("name", "kind", "vendor"),
    [("cpu", 0, 0), ("cuda", 1, 0x10DE), ("dml", 1, 0x1414), ("cann", 3, 0x19E5), ("gpu", 1, 0)],
)
def test_devices(runtime, lower, name, kind, vendor):
    device = runtime.OrtDevice.make(name, 0)._get_c_device()
    assert (device.device_type(), device.vendor_id(), device.device_id()) == (kind, vendor, 0)
    made = lower.OrtDevice(getattr(lower.OrtDevice, name)(), 0, 2 * kind)
    assert (made.device_type(), made.device_id()) == (kind, 2 * kind)


@pytest.mark.parametrize("name", ["logreg_iris.onnx", "mul_1.onnx", "sigmoid.onnx"])
def test_examples_have_the_documented_inputs_and_outputs(runtime, name):
    path = importlib.import_module(f"{runtime.__name__}.datasets").get_example(name)
    session = runtime.InferenceSession(path, providers=[CPU])
    (port,) = session.get_inputs()
    names = port.name, *(output.name for output in session.get_outputs())
    x = np.resize(np.float32([5, 3.5, 5.9, 2.7, 7.2, 3]), port.shape)
    first, *others = session.run(None, {port.name: x})
    if name == "logreg_iris.onnx":
        assert names == ("float_input", "label", "probabilities")
        assert [max(row, key=row.get) for row in others[0]] == first.tolist()
    elif name == "mul_1.onnx":
        assert names == ("X", "Y")
        assert_array_equal(first, x * np.float32([[1, 2], [3, 4], [5, 6]]))
    else:
        assert (names, port.shape) == (("x", "y"), [3, 4, 5])
        np.testing.assert_allclose(first, 1 / (1 + np.exp(-x)), rtol=1e-5)


def test_the_backend_takes_a_dict_as_the_value_of_a_lone_map(runtime):
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["": 17, "ai.onnx.ml": 1]>
        g (map(int64, float) x) => (float[1, 2] y) {
            y = ai.onnx.ml.DictVectorizer <int64_vocabulary = [7, 3]> (x)
        }""")
    backend = importlib.import_module(f"{runtime.__name__}.backend")
    assert backend.prepare(model).run({3: 0.5})[0].tolist() == [[0, 0.5]]


def test_the_public_device_wraps_one_of_the_lower_layer():
    device = ortcore.OrtDevice(ortcore.OrtDevice.make("cuda", 1)._get_c_device())
    assert (device.device_id(), device.device_type()) == (1, ortcore.OrtDevice.cuda())
