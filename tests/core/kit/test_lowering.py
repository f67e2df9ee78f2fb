"""What providers that compile share: definitions, operators, deferred faults and saved parts."""

import operator

import numpy as np
import onnx_ir as ir
import pytest
from numpy.testing import assert_array_equal
from onnx.helper import make_node

from ortcore.graph.model import load
from ortcore.planning.preparation import make_context, prepare
from ortcore.planning.settings import Settings
from ortcore.plugin import (
    Compiled,
    CompileError,
    DeferredFaults,
    Executable,
    RunContext,
    TensorAlgebra,
    Unsupported,
    definition_of,
    element_type,
    has_definition,
    load_or_build,
)
from ortcore.testing import make_model


def prepared(nodes, inputs):
    model = make_model(nodes, inputs, ["y"])
    return prepare(load(model), Settings(), make_context(Settings())).graph


def one_node(op_type, dtype=np.float32):
    return prepared([make_node(op_type, ["x"], ["y"])], {"x": (dtype, [2])})[0]


def definition(node):
    return definition_of(
        node, node.outputs, make_context(Settings()), lambda n: n.op_type == node.op_type
    )


def test_a_value_that_is_no_tensor_becomes_a_refusal():
    node = one_node("Abs", np.int8)
    assert element_type(node.outputs[0]) == np.int8
    sequence = ir.Value(name="s", type=ir.SequenceType(ir.TensorType(ir.DataType.FLOAT)))
    with pytest.raises(Unsupported) as raised:
        element_type(sequence)
    refusal = raised.value.refusal(node)
    assert (refusal.node, refusal.code) == (node, "type") and "'s'" in refusal.detail


def test_a_definition_reads_the_inputs_of_its_node():
    node = one_node("Mish")
    graph = definition(node)
    assert has_definition(node)
    assert [inner.op_type for inner in graph] == ["Softplus", "Tanh", "Mul"]
    assert [value.name for value in graph.inputs] == ["x"]


@pytest.mark.parametrize(
    ("op_type", "dtype", "code"), [("Exp", np.float32, "operator"), ("Shrink", np.uint64, "type")]
)
def test_a_missing_or_invalid_definition_is_unsupported(op_type, dtype, code):
    node = one_node(op_type, dtype)
    assert has_definition(node) == (code == "type")
    with pytest.raises(Unsupported) as raised:
        definition(node)
    assert raised.value.code == code


class Recorder(TensorAlgebra):
    def combine(self, op_type, other):
        return op_type, other


def test_operators_are_named_as_in_onnx():
    names = {"add": "Add", "sub": "Sub", "mul": "Mul", "truediv": "Div", "and_": "And", "or_": "Or"}
    names |= {"lt": "Less", "le": "LessOrEqual", "gt": "Greater", "ge": "GreaterOrEqual"}
    for function, op_type in names.items():
        assert getattr(operator, function)(Recorder(), 2) == (op_type, 2)
    assert -Recorder() == ("Mul", -1)


@pytest.mark.parametrize(("position", "kept"), [(0, [1, 1, 0]), (1, [1, 0, 0]), (2, [0, 1, 0])])
def test_a_fault_counts_only_where_its_element_is_kept(position, kept):
    class Mask(np.ndarray):
        __hash__ = object.__hash__

    wrong, condition = (np.array(bits, bool).view(Mask) for bits in ([1, 1, 0], [1, 0, 1]))
    where = ir.Node("", "Where", [ir.Value(name=name) for name in "cab"])
    checked = []
    faults = DeferredFaults(lambda *fault: checked.append(fault))
    faults.of(where.inputs[position])[wrong] = "too large"
    faults.pass_through(where, [condition, None, None])
    assert not checked
    faults.use(where.outputs[0], where.outputs[0])
    ((mask, reason),) = checked
    assert_array_equal(mask, kept)
    assert reason == "too large"


class Adding(Executable):
    def __init__(self, amount):
        self.amount, self.notes = amount, ["adds"]

    def __call__(self, inputs, run):
        return [inputs[0] + self.amount]


def chain(monkeypatch, *op_types):
    """Nodes in a row, in which each Abs stands in for an EPContext node."""
    monkeypatch.setattr(Compiled, "of", lambda n: Compiled(b"") if n.op_type == "Abs" else None)
    names = ["x", *(f"v{number}" for number in range(1, len(op_types))), "y"]
    nodes = [make_node(op_type, [a], [b]) for op_type, a, b in zip(op_types, names, names[1:])]
    return prepared(nodes, {"x": (np.float32, [1])})


def test_saved_nodes_are_loaded_one_by_one_and_the_rest_is_built_in_runs(monkeypatch):
    graph, pieces = chain(monkeypatch, "Sin", "Cos", "Abs", "Abs", "Exp"), []

    def build(piece):
        pieces.append([node.op_type for node in piece])
        return Adding(1)

    executable = load_or_build(graph, lambda node, saved: Adding(100), build)
    assert pieces == [["Sin", "Cos"], ["Exp"]]
    assert executable([0], RunContext()) == [202]
    assert executable.notes == ["adds"]


def test_a_piece_that_fails_blames_the_partitions_own_nodes(monkeypatch):
    graph = chain(monkeypatch, "Abs", "Sin", "Cos")

    def build(piece):
        raise CompileError("no", [piece[0]])

    with pytest.raises(CompileError) as raised:
        load_or_build(graph, lambda node, saved: Adding(0), build)
    assert list(raised.value.nodes) == list(graph)[1:]
