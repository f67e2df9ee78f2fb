"""Device values, DLPack, a user's stream, and a second provider on the same device."""

import importlib

import numpy as np
import pytest
from onnx.helper import make_node

import ortcore
from ortcore import OrtValue
from ortcore.errors import InvalidArgument
from ortcore.plugin import Device, KernelProvider, KernelRegistry
from ortcore.testing import make_model, open_session
from ortcore_cuda.provider import CudaProvider
from tests.plugins.cuda.support import BF16, CUDA, F32, assert_near, random, session_for

NODES = [make_node("Add", ["x", "x"], ["twice"]), make_node("Neg", ["twice"], ["y"])]
X = random(3, 8)


@pytest.fixture
def cupy(gpu):
    return importlib.import_module("cupy")


def bound(session, x):
    binding = session.io_binding()
    binding.bind_ortvalue_input("x", x)
    binding.bind_output("y", "cuda")
    session.run_with_iobinding(binding)
    return binding.get_outputs()[0]


@pytest.mark.parametrize(
    "array", [X, X.astype(BF16), X.T, X[:0], np.array(True)], ids=lambda a: f"{a.dtype}{a.shape}"
)
@pytest.mark.usefixtures("gpu")
def test_a_value_goes_to_the_device_and_back(array):
    value = OrtValue.ortvalue_from_numpy(array, "cuda", 0)
    assert (value.device_name(), value.shape()) == ("cuda", list(array.shape))
    assert value.numpy().tobytes() == array.tobytes()


@pytest.mark.parametrize("graphs", [False, True])
def test_bound_values_never_visit_the_host(gpu, graphs):
    session = session_for(NODES, {"x": X}, enable_cuda_graph=graphs)
    x = OrtValue.ortvalue_from_numpy(X, "cuda", 0)
    y = OrtValue.ortvalue_from_shape_and_type(X.shape, F32, "cuda", 0)
    binding = session.io_binding()
    binding.bind_ortvalue_input("x", x)
    binding.bind_ortvalue_output("y", y)
    for scale in range(4):
        x.update_inplace(X * scale)
        if gpu:
            gpu.counts()
        session.run_with_iobinding(binding)
        assert not gpu or not gpu.counts().keys() & {"upload", "download"}
        np.testing.assert_array_equal(y.numpy(), -2 * (X * scale))


def test_raw_pointers_are_bound(cupy):
    x, y = cupy.asarray(X), cupy.zeros(X.shape, F32)
    session = session_for(NODES, {"x": X})
    binding = session.io_binding()
    binding.bind_input("x", "cuda", 0, F32, X.shape, x.data.ptr)
    binding.bind_output("y", "cuda", 0, F32, X.shape, y.data.ptr)
    session.run_with_iobinding(binding)
    np.testing.assert_array_equal(y.get(), -2 * X)


@pytest.mark.parametrize("graphs", [False, True])
def test_dlpack_to_and_from_cupy_shares_memory(cupy, graphs):
    x = cupy.asarray(X)
    value = OrtValue.from_dlpack(x)
    assert value.data_ptr() == x.data.ptr
    result = bound(session_for(NODES, {"x": X}, enable_cuda_graph=graphs), value)
    y = cupy.from_dlpack(result)
    assert y.data.ptr == result.data_ptr()
    np.testing.assert_array_equal(y.get(), -2 * X)


@pytest.mark.parametrize("graphs", [False, True])
def test_device_arrays_of_any_strides_and_alignment_are_read(cupy, graphs):
    session = session_for(NODES, {"x": X}, enable_cuda_graph=graphs)
    for part in (np.s_[:, :4], np.s_[:, 1:5], np.s_[:, ::2], np.s_[::-1, 7:3:-1], np.s_[:, 4:]):
        (y,) = session.run(None, {"x": cupy.asarray(X)[part]})
        np.testing.assert_array_equal(y, -2 * X[part])


def test_dlpack_to_and_from_pytorch_shares_memory(gpu):
    if gpu:
        pytest.skip("PyTorch's CUDA tensors need a real GPU")
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    with torch.cuda.stream(torch.cuda.Stream()):
        x = torch.from_numpy(X).cuda() + 1
        value = OrtValue.from_dlpack(x)
        result = bound(session_for(NODES, {"x": X}), value)
        y = torch.from_dlpack(result)
        assert (value.data_ptr(), y.data_ptr()) == (x.data_ptr(), result.data_ptr())
        np.testing.assert_array_equal(y.cpu().numpy(), -2 * (X + 1))


@pytest.mark.parametrize("graphs", [False, True])
def test_work_goes_to_the_users_stream(gpu, cupy, graphs):
    stream = cupy.cuda.Stream(non_blocking=True)
    session = session_for(
        NODES, {"x": X}, user_compute_stream=str(stream.ptr), enable_cuda_graph=graphs
    )
    for _ in range(4):
        np.testing.assert_array_equal(session.run(None, {"x": X})[0], -2 * X)
    if gpu:
        assert gpu.used_streams == {stream.ptr}
        # Everyone else's stream is waited for first, and waits in turn afterwards.
        first, *_, last = [entry for entry in gpu.log if entry[0] == "fence"]
        assert first[2] == last[1] == stream.ptr != first[1] == last[2]


class Neighbour(KernelProvider):
    """Another provider on GPU 0, with a Memory of its own, as a TensorRT plugin would have."""

    name = "NeighbourExecutionProvider"
    kernels = KernelRegistry(newest={"": 29})
    seen = []  # noqa: RUF012

    def __init__(self, options):
        super().__init__(options)
        self.memory = CudaProvider.memory_for(Device("cuda", 0))


@Neighbour.kernels.register("Neg")
def _negate(x):
    Neighbour.seen.append(x)
    return -x


@pytest.mark.parametrize("order", [1, -1], ids=["neighbour first", "neighbour second"])
def test_two_providers_on_one_device_exchange_tensors_with_no_copy(gpu, cupy, order):
    model = make_model([*NODES, make_node("Exp", ["y"], ["z"])], {"x": X})
    providers = [Neighbour, (CUDA, {"exclude_ops": "Neg"})][::order]
    session = open_session(model, providers, strict=True)
    assert [part.provider for part in session.explain().partitions] == [CUDA, Neighbour.name, CUDA]
    assert_near(session.run(None, {"x": X})[0], np.exp(-2 * X.astype(float)))
    assert isinstance(Neighbour.seen.pop(), cupy.ndarray)
    if gpu:
        work = [entry for entry in gpu.log if entry != "wait"]
        assert work == ["upload", "elementwise", "cupy", "elementwise", "download"]


def test_the_second_gpu_is_used_when_asked_for(machine):
    session = session_for(NODES, {"x": X}, device_id="1")
    binding = session.io_binding()
    binding.bind_ortvalue_input("x", OrtValue.ortvalue_from_numpy(X, "cuda", 1))
    binding.bind_output("y", "cuda", 1)
    session.run_with_iobinding(binding)
    assert binding.get_outputs()[0].__dlpack_device__() == (2, 1)
    np.testing.assert_array_equal(binding.copy_outputs_to_cpu()[0], -2 * X)
    assert ortcore.get_device() == "GPU"


@pytest.mark.usefixtures("gpu")
def test_what_cannot_be_on_the_device_is_refused():
    memory = CudaProvider.memory_for(Device("cuda", 0))
    with pytest.raises(InvalidArgument, match="Strings"):
        memory.upload(np.array(["a"], object))
    with pytest.raises(InvalidArgument, match="cannot overwrite"):
        memory.copy_into(memory.upload(X), X[:1])
    with pytest.raises(InvalidArgument, match="address"):
        memory.from_pointer(0x1002, (2,), F32)
