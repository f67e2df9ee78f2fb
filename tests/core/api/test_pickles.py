"""Pickles of every release open, so the names that they spell are part of the format."""

import io
import pickle
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import ortcore
from ortcore.api import pickles
from tests.core.api.support import NUMPY, matmul, python

VERSION_1 = Path(__file__).with_name("released") / "session-version-1.pickle"


@ortcore.custom_op("com.example", "Scale")
def scale(x, factor=2.0):
    return x * factor


def check(session):
    """The model computes y = Scale(x + w, 3) with w = [1, 2], and passes on the other inputs."""
    feed = {"x": np.float32([[10, 20]]), "m": {2: 5.0}}
    y, s, d, has = session.run(None, feed)
    assert_array_equal([y, *s], [[[33, 66]]] * 2)
    assert (d.tolist(), has.item()) == ([[0, 5]], False)
    assert_array_equal(session.run(["y"], {**feed, "w": np.float32([0, 0])})[0], [[30, 60]])
    assert [(arg.name, arg.type, arg.shape) for arg in session.get_inputs()] == [
        ("x", "tensor(float)", ["n", 2]),
        ("m", "map(int64,tensor(float))", []),
        ("o", "optional(tensor(float))", [2]),
    ]
    assert session.get_outputs()[1].type == "seq(tensor(float))"
    assert session.get_overridable_initializers()[0].type == "tensor(float)"
    assert session.get_modelmeta().producer_name == "maker"
    assert session.get_session_options().intra_op_num_threads == 1
    assert session.get_provider_options()[NUMPY]["num_of_threads"] == "1"


def test_version_1_opens_whole_in_a_new_process():
    program = f"""
import pickle, sys
session = pickle.load(open(sys.argv[1], "rb"))
from {__name__} import check
check(session)
check(pickle.loads(pickle.dumps(session)))
"""
    python("-c", program, VERSION_1)


def test_the_names_that_version_2_spells():
    spelled = set()

    class Recorder(pickle.Unpickler):
        def find_class(self, module, name):
            spelled.add(f"{module}.{name}")
            return super().find_class(module, name)

    Recorder(io.BytesIO(pickle.dumps(pickle.loads(VERSION_1.read_bytes())))).load()
    assert pickles.VERSION == 2
    assert {name.removeprefix("ortcore.") for name in spelled if name.startswith("o")} == {
        "api.enums.ExecutionMode",
        "api.enums.ExecutionOrder",
        "api.enums.GraphOptimizationLevel",
        "api.metadata.NodeArg",
        "api.open_session.unpickle",
        "api.options.SessionOptions",
        "api.session.InferenceSession",
        "contract.operators.Operator",
        "contract.plan.Metadata",
        "contract.plan.Port",
        "graph.flat.FlatGraph",
        "graph.flat.FlatNode",
        "graph.flat.FlatValue",
        "graph.custom_operators.infer_like_first_input",
    }


def test_a_pickle_of_a_later_format_is_refused(monkeypatch):
    data = pickle.dumps(ortcore.InferenceSession(matmul(), providers=[NUMPY]))
    monkeypatch.setattr(pickles, "VERSION", 1)
    with pytest.raises(ortcore.InvalidArgument, match="format 2"):
        pickle.loads(data)
