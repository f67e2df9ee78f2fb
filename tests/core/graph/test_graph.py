"""Loading and preparing graphs. Damaged models are in tests/faults."""

import pickle

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx.helper import make_function, make_node, make_opsetid

from ortcore import errors
from ortcore.contract.cache import BlobCache
from ortcore.graph.flat import digest, flatten, unflatten, weights_of
from ortcore.graph.model import load
from ortcore.graph.nodes import constant, dims, inconsistency, walk
from ortcore.graph.serialize import to_proto
from ortcore.planning.preparation import make_context, prepare
from ortcore.planning.settings import Settings
from ortcore.testing import assert_close, make_model, node_cases, open_session, run_model
from tests.core.fakes import NUMPY

X = np.array([[1.0, -2.0, 3.0]], np.float32)
W = np.arange(3 * 2**17, dtype=np.float32).reshape(3, -1) % 7


def prepared(model):
    return prepare(load(model), Settings(), make_context(Settings())).graph


def operators(model):
    return [node.op_type for node in prepared(model)]


def product():
    return make_model([make_node("MatMul", ["x", "w"], ["y"])], {"x": X}, None, {"w": W})


def test_paths_bytes_and_protos_load_alike(tmp_path):
    model, path = product(), tmp_path / "modèle ü.onnx"
    onnx.save(model, path)
    data = path.read_bytes()
    for source in (path, str(path), data, bytearray(data), model):
        assert_close(run_model(source, {"x": X}, [NUMPY]), [X @ W])
    assert model.SerializeToString() == data


def test_functions_take_attributes_defaults_and_each_other():
    leaky = make_node("LeakyRelu", ["a"], ["b"])
    leaky.attribute.add(name="alpha", ref_attr_name="slope", type=onnx.AttributeProto.FLOAT)
    opsets = [make_opsetid("", 21), make_opsetid("local", 1)]
    default = [onnx.helper.make_attribute("slope", 0.5)]
    calls = [
        make_node("Leak", ["a"], ["t"], domain="local"),
        make_node("Leak", ["t"], ["b"], domain="local", slope=0.25),
    ]
    model = make_model([make_node("Twice", ["x"], ["y", "same"], domain="local")], {"x": X})
    model.functions.extend(
        [
            make_function("local", "Twice", ["a"], ["b", "a"], calls, opsets),
            make_function("local", "Leak", ["a"], ["b"], [leaky], opsets, attribute_protos=default),
        ]
    )
    assert_close(run_model(model, {"x": X}, [NUMPY]), [np.where(X < 0, X / 8, X), X])


def test_an_initializer_that_is_an_input_may_be_overridden():
    nodes = [make_node("Neg", ["w"], ["n"]), make_node("Add", ["x", "n"], ["y"])]
    session = open_session(make_model(nodes, {"x": X, "w": X}, None, {"w": X}), [NUMPY])
    assert [port.name for port in session.get_inputs()] == ["x"]
    for feed, expected in (({}, 0 * X), ({"w": 3 * X}, -2 * X), ({}, 0 * X)):
        assert_close(session.run(None, {"x": X, **feed}), [expected])


def test_constants_are_folded_and_dead_nodes_dropped():
    nodes = [
        make_node("Constant", [], ["c"], value_floats=[1.0, 4.0, 9.0]),
        make_node("Sqrt", ["c"], ["root"]),
        make_node("Exp", ["x"], ["unused"]),
        make_node("Mul", ["x", "root"], ["y"]),
    ]
    model = make_model(nodes, {"x": X})
    assert operators(model) == ["Mul"]
    assert_close(run_model(model, {"x": X}, [NUMPY]), [X * np.float32([1, 2, 3])])


@pytest.mark.parametrize(
    ("node", "constants"),
    [
        (make_node("RandomUniformLike", ["a"], ["y"]), {"a": X}),
        (make_node("DequantizeLinear", ["a", "b"], ["y"]), {"a": np.int8([1]), "b": np.float32(2)}),
        (make_node("ConstantOfShape", ["a"], ["y"]), {"a": np.int64([2**20, 2**20])}),
        (make_node("Div", ["a", "b"], ["y"]), {"a": np.int64(1), "b": np.int64(0)}),
    ],
    ids=["random", "quantized", "huge", "failing"],
)
def test_what_is_not_folded(node, constants):
    assert operators(make_model([node], {}, None, constants)) == [node.op_type]


def test_partly_known_shapes_give_sizes_and_constants():
    nodes = [
        make_node("Shape", ["x"], ["shape"]),
        make_node("Gather", ["shape", "first"], ["rows"]),
        make_node("Gather", ["shape", "last"], ["width"]),
        make_node("Concat", ["rows", "one", "width"], ["target"], axis=0),
        make_node("Reshape", ["x", "target"], ["y"]),
    ]
    constants = {"first": [0], "last": [-1], "one": [1]}
    graph = prepared(make_model(nodes, {"x": (np.float32, ["n", 3])}, ["y", "width"], constants))
    assert dims(graph.outputs[0]) == (None, 1, 3)
    assert constant(graph.outputs[1]).tolist() == [3]


def test_stale_declared_shapes_are_not_believed():
    nodes = [make_node("Neg", ["x"], ["n"]), make_node("Shape", ["n"], ["y"])]
    model = make_model(nodes, {"x": (np.float32, ["n", 3])})
    model.graph.value_info.append(onnx.helper.make_tensor_value_info("n", 1, [8, 3]))
    assert_close(run_model(model, {"x": X}, [NUMPY]), [np.int64([1, 3])])


@pytest.mark.parametrize(
    ("node", "message"),
    [
        (make_node("Relu", ["x"], ["y"], "n", colour=1), "'n'.*no attribute 'colour'"),
        (make_node("Relu", ["x", "x"], ["y"], "n"), "'n'.*2 inputs"),
        (make_node("Add", ["x"], ["y"], "n"), "'n'.*lacks input 1"),
        (make_node("Concat", ["x"], ["y"], "n"), "'n'.*lacks the attribute 'axis'"),
        (make_node("Softmax", ["x"], ["y"], "n", axis=1.5), "'n'.*FLOAT and must be INT"),
        (make_node("And", ["x", "x"], ["y"], "n"), r"'n'.*tensor\(float\)"),
        (make_node("Frobnicate", ["x"], ["y"], "n"), "Frobnicate node 'n'.*unknown operator"),
    ],
)
def test_a_malformed_node_is_named(node, message):
    with pytest.raises(errors.InvalidGraph, match=message):
        open_session(make_model([node], {"x": X}), [NUMPY])


def test_a_newer_opset_runs_on_the_newest_definitions_with_a_warning():
    opset = onnx.defs.onnx_opset_version() + 5
    with pytest.warns(errors.OrtcoreWarning, match=f"opset {opset}"):
        model = make_model([make_node("Neg", ["x"], ["y"])], {"x": X}, opset=opset)
        assert_close(run_model(model, {"x": X}, [NUMPY]), [-X])
        model.graph.node[0].attribute.append(onnx.helper.make_attribute("novel", 1))
        with pytest.raises(errors.InvalidGraph, match="novel"):
            open_session(model, [NUMPY])


def test_the_digest_sees_weights_and_attributes():
    def fingerprint(alpha, w):
        node = make_node("Gemm", ["x", "w"], ["y"], alpha=alpha)
        return digest(prepared(make_model([node], {"x": X}, None, {"w": w})))

    assert fingerprint(0.0, W) == fingerprint(0.0, W.copy())
    assert len({fingerprint(0.0, W), fingerprint(-0.0, W), fingerprint(0.0, W + 1)}) == 3


def test_inferred_shapes_hold_for_every_node_case():
    """Providers and folding trust static sizes. Feeds are made constant to infer the most."""
    context, faults = make_context(Settings()), []
    for case in node_cases(r"^(?!.*_expanded)"):
        small = {k: v for k, v in case.feed.items() if isinstance(v, np.ndarray) and v.ndim <= 1}
        graph = context.simplify(load(case.model).graph, {}, small)
        faults += [(case.name, reason) for node in walk(graph) if (reason := inconsistency(node))]
        for value, expected in zip(graph.outputs, case.expected):
            sizes = dims(value)
            if sizes is not None and not (
                len(sizes) == expected.ndim
                and all(size in (None, real) for size, real in zip(sizes, expected.shape))
            ):
                faults.append((case.name, sizes, expected.shape))
    assert not faults


@pytest.mark.parametrize("case", ["loop13_seq", "scan9_sum", "if_opt", "constantofshape_int_zeros"])
def test_a_prepared_graph_survives_flattening_and_serialising(case):
    (case,) = node_cases(f"^test_{case}$")
    graph = prepared(case.model)
    copy = unflatten(*pickle.loads(pickle.dumps((flatten(graph), weights_of(graph)))))
    assert digest(copy) == digest(graph)
    assert_close(run_model(to_proto(copy)[0], case.feed, [NUMPY]), case.expected)


@pytest.mark.filterwarnings("ignore::ortcore.errors.FallbackWarning")
@pytest.mark.parametrize("providers", [[NUMPY], None])
def test_concat_skips_an_empty_placeholder_as_onnx_runtime_does(providers):
    feed = {"past": np.zeros((0, 0), np.float32), "x": X}
    inputs = dict.fromkeys(feed, (np.float32, [None, None]))
    model = make_model([make_node("Concat", list(feed), ["y"], axis=0)], inputs)
    peer = onnxruntime.InferenceSession(model.SerializeToString())
    assert_close(run_model(model, feed, providers), peer.run(None, feed))


@pytest.mark.parametrize("providers", [[NUMPY], None])
def test_an_input_declared_as_a_scalar_takes_any_shape_as_in_onnx_runtime(providers):
    nodes = [make_node("Neg", ["x"], ["y"]), make_node("Size", ["x"], ["n"])]
    model = make_model(nodes, {"x": (np.float32, [])}, ["y", "n"])
    session = open_session(model, providers)
    for x in (X[0, 0, ...], X[0, :1], X, X, X[0, 0, ...]):
        assert_close(session.run(None, {"x": x}), [np.asarray(-x), np.array(x.size)])


def test_a_long_chain_of_gradients_is_refused():
    nodes = [make_node("Sin", ["x"], ["d0"])]
    for n in range(40):
        given = {"domain": "ai.onnx.preview.training", "xs": ["x"], "y": f"d{n}"}
        nodes.append(make_node("Gradient", ["x"], [f"d{n + 1}"], **given))
    with pytest.raises(errors.InvalidGraph, match="limit of 16"):
        load(make_model(nodes, {"x": X}))


def test_cached_inline_weights_follow_the_files_contents_and_outlive_it(tmp_path):
    path, cache = tmp_path / "model.onnx", BlobCache(tmp_path / "cache")
    tables = [np.arange(2**21 + 3, dtype=np.float32) + shift for shift in (0, 0, 1)]
    loaded = []
    for table in tables:
        constants = {"a": table, "b": -table[:1025]}
        onnx.save(make_model([], {}, list(constants), constants), path)
        loaded.append(load(path, cache=cache).graph.initializers)
    path.write_bytes(b"")
    assert len(list(cache.folder.iterdir())) == 2
    for table, weights in zip(tables, loaded):
        assert_close([constant(weights[name]) for name in "ab"], [table, -table[:1025]], 0, 0)


def test_a_split_by_fed_sizes_keeps_the_other_axes():
    nodes = [make_node("Split", ["x", "sizes"], ["a", "b"], axis=-1)]
    model = make_model(nodes, {"x": (np.float32, [3, 5]), "sizes": (np.int64, [2])})
    outputs = open_session(model, ["NumPyExecutionProvider"]).get_outputs()
    assert [output.shape for output in outputs] == [[3, None]] * 2
