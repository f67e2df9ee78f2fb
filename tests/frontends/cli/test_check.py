import numpy as np
import onnx
import onnxruntime
import pytest
from onnx.helper import make_node

from benchmarks import models
from ortcore.testing import assert_close, make_model, mismatch, run_model
from ortcore_cli.tools.check import check
from ortcore_cli.tools.error import relative_error
from tests.core.fakes import NUMPY
from tests.frontends.cli.faulty import Rounding, scaling


def test_a_subtly_wrong_kernel_is_named_in_minilm(minilm, tmp_path):
    target = "/encoder/layer.3/attention/self/Softmax"
    provider, feed = scaling(1.002, lambda node: node.name == target), models.feed("minilm", 1, 8)
    result = check(minilm, feed, [provider, NUMPY], output=tmp_path)
    assert (result.culprit.node, result.culprit.provider, result.cause) == (
        target,
        provider.name,
        "own",
    )
    assert result.culprit.own_error == pytest.approx(0.002, rel=1e-2)

    small, inputs = result.reproducer[0], dict(np.load(result.reproducer[1]))
    assert [node.name for node in onnx.load(small).graph.node] == [target]
    right = onnxruntime.InferenceSession(small).run(None, inputs)
    assert_close(list(np.load(result.reproducer[2]).values()), right)
    assert mismatch(run_model(small, inputs, [provider]), right)

    assert result.remedy[0][1] == {"exclude_nodes": [target]}
    peer = onnxruntime.InferenceSession(minilm).run(None, feed)
    assert relative_error(run_model(minilm, feed, result.remedy), peer) < 1e-5


def test_at_bf16_it_reports_where_the_error_grows(minilm):
    openvino = pytest.importorskip("openvino")
    if "BF16" not in openvino.Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES"):
        pytest.skip("this CPU has no bfloat16")
    providers = [("OpenVINOExecutionProvider", {"precision": "BF16"})]
    result = check(minilm, models.feed("minilm", 1, 8), providers, 1e-3)
    assert not result.ok and result.culprit.provider == "OpenVINOExecutionProvider"
    assert result.growth and all(row.error > row.inherited_error for row in result.growth)
    assert result.remedy == ["OpenVINOExecutionProvider"]


def test_the_coarsest_node_leads_the_growth(perceptron, feed):
    result = check(perceptron, feed, [(Rounding, {"coarse": True}), NUMPY], 1e-2)
    assert result.culprit.node == "product2"
    assert max(result.growth, key=lambda row: row.error - row.inherited_error).node == "product2"


def test_small_errors_that_add_up(feed):
    nodes = [make_node("Neg", [f"v{n}" if n else "x"], [f"v{n + 1}"], f"n{n}") for n in range(5)]
    result = check(make_model(nodes, feed), feed, [scaling(1.0004, lambda node: True)], 1e-3)
    assert (result.culprit.node, result.cause) == ("n2", "accumulated")


def test_a_fault_that_only_shows_in_a_fusion_is_found_by_bisection(perceptron, feed, tmp_path):
    def fused(node):
        source = node.inputs[0]
        return node.name == "tanh1" and source.producer() and not source.is_graph_output()

    result = check(perceptron, feed, [scaling(1.01, fused), NUMPY], output=tmp_path)
    assert (result.culprit.node, result.cause) == ("tanh1", "fused")
    assert [node.name for node in onnx.load(result.reproducer[0]).graph.node] == [
        "product1",
        "tanh1",
    ]


def test_random_numbers_are_no_divergence(feed):
    nodes = [make_node("RandomNormalLike", ["x"], ["r"]), make_node("Abs", ["r"], ["y"], "abs")]
    model = make_model(nodes, feed)
    assert check(model, feed, [NUMPY]).ok
    assert check(model, feed, [scaling(2, lambda node: node.name == "abs")]).culprit.node == "abs"


@pytest.mark.parametrize(
    ("actual", "exact", "error"),
    [
        ([3e200, 5e200], [3e200, 4e200], 0.2),
        ([np.nan, np.inf, 1], [np.nan, np.inf, 1], 0),
        ([np.nan, 1], [1, 1], np.inf),
        ([1], [1, 1], np.inf),
        ([0.5], [0], 0.5),
        ([], [], 0),
    ],
)
def test_relative_error(actual, exact, error):
    assert relative_error(np.float64(actual), np.float64(exact)) == pytest.approx(error)
