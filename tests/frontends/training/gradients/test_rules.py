"""Every rule and definition, against float64 central differences and on ONNX Runtime."""

import os

import numpy as np
import onnx
import pytest

from ortcore.testing import assert_close, run_model
from ortcore.training import backward
from ortcore_training.gradients.table import DEFINITIONS, RULES
from tests.frontends.training.gradients.cases import all_cases
from tests.frontends.training.gradients.checking import NUMPY, assert_gradients_match, run_on_peer

# Another seed draws other shapes.
CASES = all_cases(int(os.environ.get("ORTCORE_GRADIENT_SEED", "0")))
# Differences cannot check these, or need more than one node. They have tests of their own.
APART = {
    *("Bernoulli", "RandomNormalLike", "RandomUniformLike"),
    *("QuantizeLinear", "com.microsoft.QuantizeLinear", "ai.onnx.preview.training.Gradient"),
}

# These have another form for operands of unknown rank.
RANKLESS = {"MatMul", "Gather", "Slice", "Tile", "ReduceMean", "PRelu", "Expand"}


def test_every_rule_and_definition_has_a_case():
    known = {f"{domain}.{op_type}".lstrip(".") for domain, op_type in {*RULES, *DEFINITIONS}}
    assert known - {case.operator for case in CASES} == APART


@pytest.mark.parametrize(
    "case", [case for case in CASES if case.operator in RANKLESS], ids=lambda case: case.operator
)
def test_needs_no_ranks(case):
    assert_gradients_match(*case.model(declared="unranked"))


@pytest.mark.parametrize("operator", ["Conv", "MaxPool", "If", "Scan"])
def test_runs_wholly_on_the_native_provider(operator):
    case = next(case for case in CASES if case.operator == operator)
    model, feed, wrt = case.model(np.float32)
    graph = backward(model, "loss", wrt)
    found = run_model(graph, feed, ["NativeExecutionProvider"], strict=True)
    assert_close(found, run_model(graph, feed, NUMPY), 1e-3, 1e-4)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.operator)
def test_matches_differences_and_the_peer(case):
    gradients = assert_gradients_match(
        *case.model(case.only, case.declared), is_rounded=case.is_rounded or case.only != np.float64
    )
    model, feed, wrt = case.model(np.float32, "static")
    graph = backward(model, "loss", wrt)
    onnx.checker.check_model(graph, full_check=True)
    if not case.no_peer:
        expected = [gradient.astype(np.float32) for gradient in gradients]
        assert_close(run_on_peer(graph, feed)[1:], expected, 1e-3, 2e-4)
