"""The bindings and the double against the real CuPy, cuBLASLt and cuDNN, with no device."""

import ctypes
import inspect
import re
import subprocess
import weakref
from pathlib import Path

import pytest

from ortcore.errors import EPFail
from ortcore_cuda.native import cublaslt, cudnn_api, driver, library, nvrtc
from ortcore_cuda.native.cudnn import Cudnn
from ortcore_cuda.native.library import INT, POINTER, SIZE, Library, LibraryError, integers
from tests.plugins.cuda import shim
from tests.plugins.cuda.double import arrays, cuda
from tests.plugins.cuda.support import BF16, F16, F32, F64

every_float = pytest.mark.parametrize("dtype", [F32, F16, BF16, F64], ids=str)


def load(module, **extra):
    """The real library, with some functions that only these tests call."""
    interface = module.INTERFACE
    functions = {**interface.functions, **extra}
    try:
        return Library(
            library.Interface(interface.name, interface.title, interface.status_name, functions)
        )
    except EPFail as error:
        pytest.skip(str(error))


_PRELUDE = """
template <class T> constexpr int code = sizeof(T) * 2 + (__is_same(T, double) ? 100 : 0);
template <class T> constexpr int code<T*> = 1;
template <class R, class... A> constexpr bool takes(R (*)(A...), const int (&codes)[sizeof...(A)]) {
  int at = 0;
  return sizeof(R) == sizeof(int) && ((code<A> == codes[at++]) && ...);
}
"""


def _code(kind):
    return 1 if kind is POINTER else ctypes.sizeof(kind) * 2 + 100 * (kind is ctypes.c_double)


@pytest.mark.parametrize(
    ("module", "header"),
    [(nvrtc, "nvrtc.h"), (cublaslt, "cublasLt.h"), (cudnn_api, "cudnn.h")],
    ids=["NVRTC", "cuBLASLt", "cuDNN"],
)
def test_signatures_constants_and_structures_match_the_headers(module, header):
    load(module)
    if reason := shim.why_unusable():
        pytest.skip(reason)
    from cuda.pathfinder import find_nvidia_header_directory, load_nvidia_dynamic_lib

    beside = Path(load_nvidia_dynamic_lib(module.INTERFACE.name).abs_path).parents[1] / "include"
    claims = [
        f"takes({name}, {{{', '.join(str(_code(kind)) for kind in kinds)}}})"
        for name, kinds in module.INTERFACE.functions.items()
    ]
    constants = getattr(module, "Constant", None)
    claims += [
        f"{name} == {int(value)}"
        for name, value in (constants.__members__ if constants else {}).items()
    ]
    for structure in vars(module).values():
        if isinstance(structure, type) and issubclass(structure, ctypes.Structure):
            kind = structure.__doc__
            claims.append(f"sizeof({kind}) == {ctypes.sizeof(structure)}")
            claims += [
                f"__builtin_offsetof({kind}, {name}) == {getattr(structure, name).offset}"
                for name, _ in structure._fields_
            ]
    text = f"#include <{header}>\n{_PRELUDE}" + "".join(f"static_assert({c});\n" for c in claims)
    folders = [f"-I{folder}" for folder in (beside, find_nvidia_header_directory("cudart"))]
    command = ["g++", "-std=c++17", "-w", "-fsyntax-only", *folders, "-x", "c++", "-"]
    done = subprocess.run(command, input=text, text=True, capture_output=True)
    assert not done.returncode, done.stderr


@every_float
def test_cublaslt_takes_our_descriptors_and_gives_them_back(dtype):
    kinds = ("MatmulDesc", "MatrixLayout", "MatmulPreference")
    real = load(
        cublaslt,
        **{f"cublasLt{k}GetAttribute": [POINTER, INT, POINTER, SIZE, POINTER] for k in kinds},
    )

    def get(kind, handle, attribute, ctype=ctypes.c_int32):
        value, written = ctype(), SIZE()
        arguments = ctypes.byref(value), ctypes.sizeof(value), ctypes.byref(written)
        real.call(f"cublasLt{kind}GetAttribute", handle, attribute, *arguments)
        return value.value

    left, right = cublaslt.Operand(True, 6, 48, 256), cublaslt.Operand(False, 9, 0, 8)
    product = cublaslt.Problem(dtype, 3, 5, 9, 7, left, right, True, tf32=True)
    d = cublaslt.Description(real, product, 1234)
    # Compute type, both transposes and the epilogue.
    compute = {F32: 77, F64: 70}.get(dtype, 68)
    assert [get("MatmulDesc", d.operation, at) for at in (0, 3, 4, 7)] == [compute, 0, 1, 4]
    # Rows, columns, leading dimension and batch stride.
    layouts = [
        [get("MatrixLayout", m, at, ctypes.c_int64) for at in (2, 3, 4, 6)] for m in (d.a, d.b, d.d)
    ]
    assert layouts == [[9, 7, 9, 0], [5, 7, 6, 48], [9, 5, 9, 45]]
    alignments = [get("MatmulPreference", d.preference, at) for at in (5, 6, 8)]
    assert alignments == [8, 16 * dtype.itemsize, dtype.itemsize]
    assert get("MatmulPreference", d.preference, 1, ctypes.c_uint64) == 1234


@every_float
@pytest.mark.parametrize("channels_last", [False, True])
def test_cudnn_takes_our_descriptors_and_agrees_on_the_output(dtype, channels_last):
    shapers = {
        "cudnnGetConvolutionNdForwardOutputDim": [POINTER] * 3 + [INT, POINTER],
        "cudnnGetConvolutionMathType": [POINTER] * 2,
    }
    real, shape, math = load(cudnn_api, **shapers), integers([0] * 4), INT()
    x, y = (2, 6, 11, 9), (2, 4, 5, 11)
    problem = cudnn_api.Convolution(
        dtype, channels_last, x, (4, 3, 3, 3), y, (1, 2), (2, 1), (2, 1), 2, False
    )
    d = cudnn_api.ConvolutionDescription(real, problem)
    real.call("cudnnGetConvolutionNdForwardOutputDim", d.operation, d.x, d.w, 4, shape)
    real.call("cudnnGetConvolutionMathType", d.operation, ctypes.byref(math))
    assert (tuple(shape), math.value) == (y, {F32: 3, F64: 0}.get(dtype, 1))


def test_libraries_that_find_no_device_fail_the_call():
    load(cublaslt), load(cudnn_api)
    if driver.version():
        pytest.skip("this machine has an NVIDIA driver")
    packed, ones = cublaslt.Operand(False, 4, 0, 256), (1, 1)
    with pytest.raises(LibraryError, match=r"cublasLt.* returned CUBLAS_STATUS_"):
        cublaslt.CublasLt().routine(cublaslt.Problem(F32, 1, 4, 4, 4, packed, packed))
    problem = cudnn_api.Convolution(F32, False, *[(1, 1, 1, 1)] * 3, (0, 0), ones, ones, 1, False)
    with pytest.raises(LibraryError, match="cudnnCreate returned CUDNN_STATUS_"):
        Cudnn("DEFAULT", 0, None).convolution(problem, 0)


def _parameters(function):
    """Cython's functions have their signatures only in their docstrings."""
    try:
        names = list(inspect.signature(function).parameters)
    except ValueError:
        listed = re.search(r"\((.*?)\)", function.__doc__)[1]
        names = [part.partition("=")[0].split()[-1] for part in listed.split(",") if part]
    return [name for name in names if name != "self"]


def test_the_double_offers_nothing_that_cupy_lacks():
    cupy = pytest.importorskip("cupy")
    for owner, table in (
        (cupy.ndarray, arrays.METHODS),
        (cupy, arrays.FUNCTIONS | arrays.CREATORS),
    ):
        for name, allowed in table.items():
            real, star = _parameters(getattr(owner, name)), (*allowed, "*").index("*")
            assert real[:star] == list(allowed[:star]), name
            assert set(allowed[star + 1 :]) <= set(real), name
    assert set(arrays.namespace()) <= set(dir(cupy))

    def public(thing):
        return {name for name in dir(thing) if not name.startswith("_")}

    assert public(arrays.ndarray) <= public(cupy.ndarray)
    for name in cuda.EXPORTS:
        assert public(getattr(cuda, name)) <= public(getattr(cupy.cuda, name)), name
    assert cupy.cuda.runtime.memcpyDeviceToDevice == cuda.runtime.memcpyDeviceToDevice
    assert _parameters(cupy.ndarray._init)[:3] == _parameters(arrays.ndarray.__init__)
    for method in ("Stream.begin_capture", "MemoryPool.set_limit", "Module.load", "Graph.launch"):
        kind, name = method.split(".")
        pair = (getattr(getattr(module, kind), name) for module in (cuda, cupy.cuda))
        assert _parameters(next(pair)) == _parameters(next(pair))


def test_a_start_of_a_cupy_array_knows_the_whole():
    """A cache's room is found that way. Views need no GPU, so the address may be any."""
    cupy = pytest.importorskip("cupy")
    pointer = cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(256, 1024, None, 0), 0)
    whole = cupy.ndarray((2, 8, 4), F32, pointer)
    start = whole[:, :3]
    assert weakref.ref(whole)() is start.base and whole.base is None
    assert (start.data.ptr, start.strides) == (256, whole.strides)
