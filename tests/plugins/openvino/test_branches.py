"""If nodes, and operands that OpenVINO must know, decided by small inputs or by shapes."""

import numpy as np
import pytest
from onnx.helper import make_node

from ortcore.errors import FallbackWarning
from ortcore.testing import make_model
from tests.plugins.openvino.support import Nodes, check, floats, notes, session_for, settle


def branch(op_type, *inputs):
    return make_model([make_node(op_type, inputs, [f"{op_type}_result"])], {}).graph


def test_a_branch_chosen_by_an_input_stays_in_the_partition():
    g = Nodes()
    fork = g.If(
        g.Greater("rate", 9), then_branch=branch("Relu", "x"), else_branch=branch("Neg", "x")
    )
    g.MatMul(fork, floats(4, 4))
    session = session_for(model := g.model({"x": (np.float32, [None, 4]), "rate": (np.int64, [])}))
    for rate in range(20):
        check(session, model, {"x": floats(rate % 3 + 1, 4), "rate": np.array(rate)})
    assert len(session.explain().partitions) == 1 and "axes: 2 now" in notes(session)


def test_a_branch_chosen_by_a_shape_follows_the_shape():
    g = Nodes()
    g.constants["last"] = np.array([1])
    is_one = g.Equal(g.Gather(g.Shape("x"), 1), 1)
    g.Abs(g.If(is_one, then_branch=branch("Squeeze", "x", "last"), else_branch=branch("Neg", "x")))
    session = session_for(model := g.model({"x": (np.float32, [None, None])}), specialize_after=2)
    for shape in [(2, 1), (2, 3), (2, 3), (3, 1), (2, 1), (2, 1), (2, 3), (5, 2), (2, 1)]:
        check(session, model, {"x": floats(*shape)})
        settle(session)
    assert len(session.explain().partitions) == 1


def test_a_branch_chosen_by_the_data_is_left_to_the_core():
    g = Nodes()
    is_positive = g.Greater(g.ReduceSum("x", keepdims=0), 0.0)
    g.If(is_positive, then_branch=branch("Relu", "x"), else_branch=branch("Neg", "x"))
    session = session_for(model := g.model({"x": floats(3, 4)}))
    for sign in (1, -1):
        check(session, model, {"x": sign * floats(3, 4)})
    assert [node.op_type for node in session.explain().control_flow] == ["If"]


def test_axes_may_be_fed_and_may_change():
    (g := Nodes()).ReduceSum("x", "axes", keepdims=0)
    session = session_for(model := g.model({"x": floats(2, 3, 4), "axes": (np.int64, [1])}))
    for axis in (0, 2, 0, -2):
        check(session, model, {"x": floats(2, 3, 4), "axes": np.array([axis])})


def test_an_operand_that_never_repeats_ends_on_numpy():
    (g := Nodes()).Range(0, 100, "step")
    session = session_for(model := g.model({"step": (np.int64, [])}), strict=False)
    with pytest.warns(FallbackWarning, match="more than 16 ways"):
        for step in range(1, 19):
            check(session, model, {"step": np.array(step)})
