from dataclasses import replace

import numpy as np
import onnx
import pytest
from onnx.helper import make_node
from onnx.numpy_helper import from_array

import ortcore
from ortcore.graph import folding, simplify
from ortcore.kit.registry import Kernel
from ortcore.testing import make_model, node_cases, open_session, run_case
from tests.plugins.numpy.one_node import NUMPY

# The core runs these itself, or their results' sizes are not known beforehand.
UNFOLDABLE = {
    *("Constant", "If", "Loop", "Scan", "Compress", "ImageDecoder", "NonMaxSuppression"),
    *("NonZero", "SplitToSequence", "StringNormalizer", "StringSplit", "Unique"),
}


def test_every_node_case_passes_at_its_own_tolerance():
    cases = node_cases()
    assert len(cases) >= 2200
    outcomes = (run_case(case, [NUMPY], strict=True) for case in cases)
    assert [outcome for outcome in outcomes if outcome.status != "passed"] == []


def test_folding_gives_each_operators_answer_and_swallows_no_error(monkeypatch):
    """A node that fails to fold stays in the graph, where another provider would hide the bug."""
    evaluate, evaluated, failed = folding.evaluate, set(), []

    def watched(kernels, node, operands):
        evaluated.add(node.op_type)
        if (results := evaluate(kernels, node, operands)) is None:
            failed.append(node.op_type)
        return results

    monkeypatch.setattr(folding, "evaluate", watched)
    monkeypatch.setattr(simplify, "evaluate", watched)
    cases = list(with_constant_inputs())
    outcomes = [run_case(case, [NUMPY], strict=True) for case in cases]
    assert [outcome for outcome in outcomes if outcome.status != "passed"] == []
    assert failed == []
    nodes = (node for case in cases for node in onnx.load_from_string(case.model).graph.node)
    standard = {node.op_type for node in nodes if not node.domain}
    assert standard - evaluated - folding._NEVER == UNFOLDABLE


def with_constant_inputs():
    for case in node_cases("^(?!.*_expanded)"):
        if all(isinstance(value, np.ndarray) for value in case.feed.values()):
            model = onnx.load_from_string(case.model)
            del model.graph.input[:]
            model.graph.initializer.extend(from_array(v, name) for name, v in case.feed.items())
            yield replace(case, model=model.SerializeToString(), feed={})


@pytest.mark.parametrize("bug", [TypeError, KeyError, AttributeError])
@pytest.mark.parametrize("is_folded", [False, True])
def test_a_bug_in_a_kernel_is_no_refusal(monkeypatch, bug, is_folded):
    def broken(*inputs):
        raise bug("oops")

    monkeypatch.setattr(Kernel, "bind", lambda kernel, node: broken)
    feed = {"x": np.float32([1])}
    model = make_model([make_node("Neg", ["x"], ["y"])], feed, None, feed if is_folded else {})
    with pytest.raises(ortcore.RuntimeException, match=f"Neg.*{bug.__name__}"):
        session = open_session(model, [NUMPY])
        assert not is_folded
        session.run(None, feed)
