"""Small files that ask for unbounded work are refused, or their work is left to a run."""

import tracemalloc

import numpy as np
import onnx
import psutil
import pytest
from onnx.helper import make_function, make_node

from ortcore import InferenceSession, InvalidGraph, InvalidProtobuf
from ortcore.graph import limits
from ortcore.plugin import Claim
from ortcore.testing import make_model
from tests.core.api.support import NUMPY, ROOT
from tests.core.fakes import fake

SCALAR = (np.float32, [])


def peak_bytes(action):
    tracemalloc.start()
    try:
        action()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def nested(depth, op_type="If"):
    """Negates x within `depth` bodies. Built in place: copying a deep message would fail."""
    model = make_model([], {"x": SCALAR, "go": (np.bool_, [])}, ["y0"], {"once": np.int64(1)})
    graph = model.graph
    for level in range(depth):
        inner, outer = f"y{level + 1}", f"y{level}"
        if op_type == "If":
            other = make_model([make_node("Identity", ["x"], ["same"])], {}).graph
            graph.node.append(make_node("If", ["go"], [outer], else_branch=other))
            graph = graph.node[0].attribute.add(name="then_branch", type="GRAPH").g
        else:
            graph.node.append(make_node("Loop", ["once", "go", "x"], [outer]))
            graph = graph.node[0].attribute.add(name="body", type="GRAPH").g
            graph.input.extend(onnx.ValueInfoProto(name=f"{n}{level}") for n in "ics")
            graph.output.add(name=f"c{level}")
        graph.output.add(name=inner)
    graph.node.append(make_node("Neg", ["x"], [f"y{depth}"]))
    return model


def calls(depth, width=1, last="Neg"):
    """Functions that each call the next `width` times."""
    model = make_model([make_node("f0", ["x"], ["y"], domain="local")], {"x": SCALAR})
    for level in range(depth):
        op_type = f"f{level + 1}" if level + 1 < depth else last
        domain = "" if op_type == "Neg" else "local"
        nodes = [make_node(op_type, [f"v{n}"], [f"v{n + 1}"], domain=domain) for n in range(width)]
        model.functions.append(
            make_function("local", f"f{level}", ["v0"], [f"v{width}"], nodes, model.opset_import)
        )
    return model


@pytest.mark.parametrize("op_type", ["If", "Loop"])
def test_graphs_nest_up_to_the_limit(open_on, op_type):
    session = open_on(nested(limits.MAX_NESTING, op_type).SerializeToString())
    assert session.run(None, {"x": 2, "go": True})[0] == -2


@pytest.mark.parametrize("depth", [limits.MAX_NESTING + 1, 300])
def test_deeper_nesting_is_refused(depth):
    for source in (nested(depth), nested(depth).SerializeToString()):
        with pytest.raises((InvalidGraph, InvalidProtobuf), match=f"limit of {limits.MAX_NESTING}"):
            InferenceSession(source)


def test_functions_call_each_other_up_to_the_limit():
    session = InferenceSession(calls(limits.MAX_CALL_DEPTH), providers=[NUMPY])
    assert session.run(None, {"x": 2})[0] == -2


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (calls(1, last="f0"), "recursive"),
        (calls(5, last="f2"), "recursive"),
        (calls(2000), f"limit of {limits.MAX_CALL_DEPTH}"),
        (calls(60, width=2), f"limit of {limits.MAX_INLINED_NODES}"),
    ],
    ids=["itself", "a ring", "deep", "doubling"],
)
def test_runaway_functions_are_refused_before_they_are_inlined(model, message):
    def refused():
        with pytest.raises(InvalidGraph, match=message):
            InferenceSession(model)

    assert peak_bytes(refused) < 2**24


def _doubling():
    return [make_node("Concat", [f"c{n}"] * 2, [f"c{n + 1}"], axis=0) for n in range(28)]


HUGE = {
    "ConstantOfShape": [make_node("ConstantOfShape", ["shape"], ["c28"])],
    "Expand": [make_node("Expand", ["c0", "shape"], ["c28"])],
    "Tile": [make_node("Tile", ["c0", "shape"], ["c28"])],
    "Range": [make_node("Range", ["zero", "end", "one"], ["c28"])],
    "Concat": _doubling(),
}


@pytest.mark.parametrize("case", HUGE)
def test_huge_constants_are_not_computed_at_load(open_on, case):
    constants = {"shape": [2**28], "c0": np.float32([1])}
    constants |= {"zero": np.float32(0), "one": np.float32(1), "end": np.float32(2**28)}
    nodes = [*HUGE[case], make_node("Add", ["x", "c28"], ["y"])]
    before = psutil.Process().memory_info().rss
    session = open_on(make_model(nodes, {"x": SCALAR}, None, constants))
    assert session.get_outputs()[0].shape == [2**28]
    assert psutil.Process().memory_info().rss - before < 2 * limits.FOLD_TOTAL_BYTES


def test_a_sparse_tensor_cannot_grow_without_bound():
    model = make_model([make_node("Add", ["x", "w"], ["y"])], {"x": SCALAR})
    values, places = map(onnx.numpy_helper.from_array, (np.float32([1]), np.int64([0])), "wi")
    model.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(values, places, [2**40]))
    with pytest.raises(InvalidGraph, match="limit"):
        InferenceSession(model)


@pytest.mark.parametrize("group", [1, 3, 25])
@pytest.mark.parametrize("limit", [1, 10, 59])
def test_a_large_partition_is_cut_where_little_crosses_and_never_within_a_claim(limit, group):
    def claim(self, graph, free, context):
        return [Claim(*free[first : first + group]) for first in range(0, len(free), group)]

    nodes = []
    for n in range(30):
        nodes.append(make_node("Neg", [f"v{n}"], [f"minus{n}"]))
        nodes.append(make_node("Sub", [f"v{n}", f"minus{n}"], [f"v{n + 1}"]))
    provider = fake(claim=claim, max_partition_nodes=limit)
    session = InferenceSession(make_model(nodes, {"v0": SCALAR}), providers=[provider, NUMPY])
    assert session.run(None, {"v0": 1})[0] == 2**30
    parts = session.explain().partitions
    assert all(len(part.nodes) <= max(limit, group) for part in parts)
    assert all(len(part.nodes) % group == 0 for part in parts[:-1])
    if group == 1 < limit:
        assert [len(part.inputs) for part in parts] == [1] * -(-len(nodes) // limit)


def test_the_manual_states_each_limit():
    manual = (ROOT / "docs/api.md").read_text(encoding="utf-8")
    for name in ("MAX_NESTING", "MAX_CALL_DEPTH", "MAX_INLINED_NODES"):
        assert f"| {getattr(limits, name):,} " in manual
    for name in ("MAX_SPARSE_BYTES", "FOLD_NODE_BYTES", "FOLD_TOTAL_BYTES"):
        assert f"| {getattr(limits, name) // 2**20:,} MiB" in manual
