import ctypes

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from ortcore_native import target
from ortcore_native.compiler import Kernel, address_of
from ortcore_native.language import F32, I32, Span
from tests.plugins.native import guard_pages

BASELINE = "x86-64" if target.host().architecture == "x86_64" else "generic"


def convert(k, x, y, count):
    for span in k.spans(count, 8):
        value = x[span]
        y[span] = value if y.dtype.itemsize == 2 and y.dtype.kind != "i" else value.to(y.dtype)


def converted(x, dtype, cpu=""):
    y = guard_pages.empty(x.shape, dtype)
    address = address_of(Kernel(convert, (x.dtype, y.dtype, int)), target.chosen(cpu))
    arguments = np.array([x.ctypes.data, y.ctypes.data, x.size])
    ctypes.CFUNCTYPE(None, ctypes.c_void_p)(address)(arguments.ctypes.data)
    return y


def assert_same(actual, expected):
    is_nan = np.isnan(expected.astype(np.float32))
    assert_array_equal(np.isnan(actual.astype(np.float32)), is_nan)
    assert actual[~is_nan].tobytes() == expected[~is_nan].tobytes()


@pytest.mark.parametrize("cpu", ["", BASELINE])
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_halves_convert_as_numpy_does(dtype, cpu):
    halves = np.arange(2**16 - 3, dtype=np.uint16).view(dtype)
    with np.errstate(all="ignore"):
        exact = halves.astype(np.float32)
        assert_same(converted(halves, F32, cpu), exact)
        ties = ((exact[1:].astype(np.float64) + exact[:-1]) / 2).astype(np.float32)
        drawn = np.random.default_rng(0).integers(0, 2**32, 10**5, np.uint32).view(np.float32)
        x = np.r_[exact, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), drawn, 65520]
        x = x.astype(np.float32)
        assert_same(converted(x, dtype, cpu), x.astype(dtype))


def test_a_float_out_of_range_has_a_defined_integer():
    x = np.float32([-1.9, 2**31 - 128, 2**31, -(2**31), -1e30, np.nan, np.inf])
    assert converted(x, I32).tolist() == [-1, 2**31 - 128, *[-(2**31)] * 5]


def mixes_types(k, x):
    x[0] = x[0] + k.constant(1, I32)


def branches_in_python(k, x):
    if x[0] > 0:
        x[0] = 0


def narrows_a_vector(k, x):
    x[Span(0, 4)] = x[Span(0, 8)]


@pytest.mark.parametrize("function", [mixes_types, branches_in_python, narrows_a_vector])
def test_a_mistake_in_a_kernel_is_a_type_error(function):
    with pytest.raises(TypeError):
        Kernel(function, (F32,)).source(target.host())
