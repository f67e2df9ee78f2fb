"""Whatever form an input has, its values are what counts; and outputs are the caller's."""

import array
import types

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from onnx.helper import make_node

import ortcore
from ortcore.testing import make_model
from tests.core.api.support import NUMPY, W, X, matmul, parse, whole


def _read_only(x):
    x = x.copy()
    x.flags.writeable = False
    return x


class Exporter:
    def __array__(self, dtype=None, copy=None):
        return X


FORMS = {
    "fortran": np.asfortranarray,
    "reversed": lambda x: x[::-1, ::-1].copy()[::-1, ::-1],
    "strided": lambda x: np.repeat(x, 2, axis=1)[:, ::2],
    "unaligned": lambda x: np.frombuffer(b"\0" + x.tobytes(), x.dtype, offset=1).reshape(x.shape),
    "record field": lambda x: np.rec.fromarrays([x.astype("u1"), x], names="pad,x")["x"],
    "swapped": lambda x: x.astype(x.dtype.newbyteorder()),
    "swapped fortran": lambda x: np.asfortranarray(x.astype(x.dtype.newbyteorder())),
    "read-only": _read_only,
    "subclass": np.ma.masked_array,
    "lists": lambda x: x.tolist(),
    "rows": tuple,
    "__array__": lambda x: Exporter(),
    "memoryview": memoryview,
}


@pytest.mark.filterwarnings("ignore:invalid value encountered in cast")
def test_every_form_of_an_input_gives_one_answer(open_on):
    session = open_on(matmul())
    for name, form in FORMS.items():
        session.run(None, {"x": X})  # The check of a shape that was seen before is shorter.
        (y,) = session.run(None, types.MappingProxyType({"x": form(X)}))
        assert type(y) is np.ndarray
        assert_array_equal(y, X @ W, name, strict=True)


@pytest.mark.parametrize("code", ["f2", "f8", "i2", "i4", "i8", "u4", ml_dtypes.bfloat16])
def test_byte_order_is_honoured_for_every_width(open_on, code):
    x = np.arange(1, 5).astype(code)
    model = make_model([make_node("Cast", ["x"], ["y"], to=1)], {"x": x})
    swapped = x.byteswap().view(x.dtype.newbyteorder())
    assert open_on(model).run(None, {"x": swapped})[0].tolist() == [1, 2, 3, 4]


@pytest.mark.parametrize("scalar", [3, np.int64(3), np.longlong(3), np.array(3)])
def test_a_scalar_goes_in_in_any_form_and_comes_out_as_an_array(open_on, scalar):
    (y,) = open_on(parse("g (int64 x) => (int64 y) { y = Neg(x) }")).run(None, {"x": scalar})
    assert (type(y), y.shape, y.dtype, y) == (np.ndarray, (), np.int64, -3)


@pytest.mark.parametrize("given", [["é", ""], np.array(["é", ""]), np.array(["é".encode(), b""])])
def test_strings_go_in_in_any_form(given):
    model = parse("g (string[2] x) => (string[2] y) { y = StringConcat(x, x) }")
    (y,) = ortcore.InferenceSession(model, providers=[NUMPY]).run(None, {"x": given})
    assert (y.dtype, y.tolist()) == (object, ["éé", ""])


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (np.float32([1, 2]), "tensor.float.*expected.*int32"),
        (np.array(["1", "2"]), "expected.*int32"),
        ([1.5, 2], "not whole"),
        ([2**40, 1], "out of bounds"),
        ([np.int64(2**40), np.int64(1)], "out of bounds"),
        ([np.array(2**40), np.array(1)], "out of bounds"),
        (["1", "2"], "list"),
        ([[1], [2, 3]], "list"),
        ([1, None], "list"),
        (array.array("d", [0.5, 2]), "not whole"),
        (None, "NoneType"),
        ({"a": 1}, "dict"),
        ([1, 2, 3], "Got: 3 Expected: 2"),
        ([[1, 2]], "rank"),
    ],
)
def test_a_value_that_would_change_is_refused_and_the_session_goes_on(given, message):
    model = parse("g (int32[2] ids) => (int32[2] y) { y = Neg(ids) }")
    session = ortcore.InferenceSession(model, providers=[NUMPY])
    with pytest.raises(ortcore.InvalidArgument, match=f"ids.*{message}|{message}.*ids"):
        session.run(None, {"ids": given})
    assert session.run(None, {"ids": [1, 2.0]})[0].tolist() == [-1, -2]


def test_a_feed_that_is_no_dict_is_pointed_out():
    with pytest.raises(TypeError, match="input_feed must be a dict"):
        ortcore.InferenceSession(matmul(), providers=[NUMPY]).run(None, [X])


def test_no_output_shares_memory_with_anything(open_on):
    model = parse("""
        views (float[3, 4] x) => (float[3, 4] x, float[3, 4] same, float[12] flat, float[4, 3] t,
            float[2] w, float[2] folded, float[3, 4] r, float[3, 4] r, float[12] rf, seq(float) s)
        <float[2] w = {1, 2}, int64[1] all = {-1}> {
            same = Identity(x)
            flat = Reshape(x, all)
            t = Transpose(x)
            folded = Neg(w)
            r = Relu(x)
            rf = Reshape(r, all)
            s = SequenceConstruct(x, x, w)
        }""")
    session = open_on(model)

    def run(x):
        *tensors, sequence = session.run(None, {"x": x})
        return [*tensors, *sequence]

    x = X.copy()
    first, second = run(x), run(x)
    kept = [output.copy() for output in first]
    everything = [x, *first, *second]
    for position, output in enumerate(everything):
        assert output.flags.writeable and output.flags.c_contiguous
        assert not any(np.shares_memory(output, other) for other in everything[:position])
    for output in second:
        output[...] = 99
    run(whole(3, 4, seed=5))
    for outputs in (first, run(x)):
        for output, expected in zip(outputs, kept, strict=True):
            assert_array_equal(output, expected)


def test_outputs_outlive_their_session(open_on):
    weight = whole(4, 300)
    (y,) = open_on(matmul(weight)).run(None, {"x": X})
    open_on(matmul(-weight)).run(None, {"x": X})
    assert_array_equal(y, X @ weight)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (np.array([[b"ab", "é".encode()]], np.void).T, [["ab"], ["é"]]),
        (np.array([b"a", b"a\0b"], "V3"), ["a\0\0", "a\0b"]),
        (np.array([(b"a", b"b")], "S1,S1"), ["ab"]),
        (np.void(b"ab"), "ab"),
    ],
)
def test_void_items_are_strings_of_all_their_bytes(given, expected):
    """As in ONNX Runtime, which keeps trailing zeros."""
    model = make_model([make_node("Identity", ["x"], ["y"])], {"x": (object, None)})
    session = ortcore.InferenceSession(model, providers=[NUMPY])
    assert session.run(None, {"x": given})[0].tolist() == expected
    with pytest.raises(ortcore.InvalidArgument, match="UTF-8"):
        session.run(None, {"x": np.array([b"\xff"], np.void)})
