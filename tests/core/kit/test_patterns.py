"""The matchers that plugins share, on each form and on graphs that only look like one."""

import numpy as np
import pytest
from onnx.helper import make_node

from ortcore.graph.model import load
from ortcore.planning.preparation import make_context, prepare
from ortcore.planning.settings import Settings
from ortcore.plugin import is_closed, match_gelu, match_nan_guard, match_normalization
from ortcore.testing import make_model

NUMBERS = {"root": 2**0.5, "rough": 1.414, "zero": 0, "one": 1, "half": 0.5, "two": 2}
NUMBERS |= {"three": 3, "tiny": 2**-10, "negative": -0.25, "wide": [[[[0.5]]]], "zeros": [0]}
NUMBERS |= {"cubic": 0.044715, "slope": (2 / np.pi) ** 0.5}
AXES = {"last": [-1], "third": [2], "second": [1], "both": [2, 1]}

ERF = "s = Div x root; e = Erf s; p = Add e one; g = Mul x p; y = Mul g half"
TANH = (
    "c = Pow x three; k = Mul c cubic; t = Add x k; s = Mul t slope; e = Tanh s; p = Add one e;"
    "h = Mul half x; y = Mul p h"
)
NORMAL = (
    "m = ReduceMean x last; d = Sub x m; q = Pow d two; v = ReduceMean q last; t = Add v tiny;"
    "r = Sqrt t; y = Div d r"
)
GUARD = "w = Softmax x; n = IsNaN w; y = Where n zero w"


def matches(matcher, text, *, outputs=("y",), shape=(2, 3, 4), dtype=np.float32, **options):
    """What the matcher finds in nodes written as `y = Add x one`."""
    lines = [line.split() for line in text.split(";")]
    nodes = [make_node(op_type, inputs, [output]) for output, _, op_type, *inputs in lines]
    constants = {name: np.array(value, dtype) for name, value in NUMBERS.items()} | AXES
    model = make_model(nodes, dict.fromkeys("xz", (dtype, shape)), outputs, constants)
    graph = prepare(load(model), Settings(), make_context(Settings())).graph
    return [found for node in graph if (found := matcher(node, **options))]


def assert_covers(found, text):
    assert (found.x.name, found.output.name) == ("x", "y")
    assert len(found.nodes) == len(text.split(";"))
    for position, node in enumerate(found.nodes):
        assert set(node.predecessors()) <= set(found.nodes[:position])
    assert is_closed(found.nodes)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize(("text", "approximate"), [(ERF, "none"), (TANH, "tanh")])
def test_gelu(text, approximate, dtype):
    (found,) = matches(match_gelu, text, dtype=dtype)
    assert found.approximate == approximate
    assert_covers(found, text)


@pytest.mark.parametrize(
    ("old", "new"),
    [("root", "rough"), ("half", "two"), ("half", "wide"), ("Mul x", "Mul z"), ("Add", "Sub")],
)
def test_not_gelu(old, new):
    assert not matches(match_gelu, ERF.replace(old, new))


def test_a_caller_may_accept_rougher_coefficients():
    assert matches(match_gelu, ERF.replace("root", "rough"), tolerance=1e-3)


@pytest.mark.parametrize(
    ("old", "new", "axes"),
    [
        ("last", "last", (-1,)),
        ("q last", "q third", (-1,)),
        ("last", "second", (-2,)),
        ("last", "both", (-2, -1)),
        ("Pow d two", "Mul d d", (-1,)),
        ("v tiny", "tiny v", (-1,)),
        ("y = Div d r", "i = Reciprocal r; y = Mul i d", (-1,)),
    ],
)
def test_normalization(old, new, axes):
    (found,) = matches(match_normalization, text := NORMAL.replace(old, new))
    assert (found.axes, found.epsilon) == (axes, 2**-10)
    assert_covers(found, text)


@pytest.mark.parametrize(("name", "axes"), [("last", (-1,)), ("third", (2,))])
def test_axes_stay_as_written_if_the_rank_is_unknown(name, axes):
    (found,) = matches(match_normalization, NORMAL.replace("last", name), shape=None)
    assert found.axes == axes


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("q last", "q second"),
        ("two", "three"),
        ("tiny", "negative"),
        ("tiny", "wide"),
        ("ReduceMean x", "ReduceMean z"),
        ("Div d", "Div x"),
        ("Div", "Mul"),
    ],
)
def test_not_normalization(old, new):
    assert not matches(match_normalization, NORMAL.replace(old, new))


@pytest.mark.parametrize(("more", "outputs"), [("", ["y", "d"]), ("; o = Neg r", ["y", "o"])])
def test_a_pattern_whose_inner_values_are_needed_is_not_closed(more, outputs):
    (found,) = matches(match_normalization, NORMAL + more, outputs=outputs)
    assert not is_closed(found.nodes)


def test_nan_guard():
    (found,) = matches(match_nan_guard, GUARD.replace("zero", "zeros"), shape=None)
    assert (found.x.name, [node.op_type for node in found.nodes]) == ("w", ["IsNaN", "Where"])


@pytest.mark.parametrize(("old", "new"), [("zero", "one"), ("IsNaN w", "IsNaN z")])
def test_not_a_nan_guard(old, new):
    assert not matches(match_nan_guard, GUARD.replace(old, new))
