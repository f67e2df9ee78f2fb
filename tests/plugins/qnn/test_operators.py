"""Operators against ONNX's node cases and against random ones. None may be wrong or crash."""

from pathlib import Path

import numpy as np
import onnx
import pytest

from ortcore.testing import node_cases, run_cases
from tests.plugins.qnn.random_cases import random_case
from tests.plugins.qnn.random_networks import random_network
from tests.plugins.qnn.random_nodes import MAKERS
from tests.plugins.qnn.support import QNN

# Where the library, used in the plain way, crashes or is wrong.
KNOWN_FAULTS = (
    r"averagepool_2d_(pads|same|precomputed_pads|ceil_last)|convtranspose|top_k|single_class"
    r"|softmax_large_number|exclude_outside|pytorch_half_pixel|edge_pad|gemm_high_rank"
)
PASSING_RANDOM = "passing_random_cases.txt"


def outcomes(cases, tolerance=0.0):
    return run_cases([QNN], cases, strict=True, tolerance=tolerance)


def test_onnxs_node_cases(assert_pinned, request):
    """A sample, for time's sake, with a pinned case of every operator. `--repin` runs them all."""
    if request.config.getoption("--repin"):
        cases = node_cases()
    else:
        chosen = [*node_cases()[::13], *node_cases(KNOWN_FAULTS), *pinned_by_operator().values()]
        cases = {case.name: case for case in chosen}.values()
    assert_pinned(outcomes(cases, 1e-2))


def pinned_by_operator():
    pinned = set(Path(__file__).with_name("passing_cases.txt").read_text().split())
    cases = (case for case in node_cases() if case.name in pinned)
    graphs = ((onnx.load_from_string(case.model).graph, case) for case in cases)
    return {graph.node[0].op_type: case for graph, case in graphs if len(graph.node) == 1}


def test_random_float_operators(assert_pinned):
    cases = [random_case(name, seed) for name in MAKERS for seed in range(14)]
    assert_pinned(outcomes(cases), PASSING_RANDOM)


@pytest.mark.parametrize("activations", [np.uint8, np.uint16])
def test_random_quantized_operators(assert_pinned, activations):
    cases = [random_case(name, seed, activations) for name in MAKERS for seed in range(20, 25)]
    assert_pinned(outcomes(cases), PASSING_RANDOM)


def test_random_networks(assert_pinned):
    kinds = (None, np.uint8, np.uint16)
    cases = [random_network(seed, kinds[seed % 3]) for seed in range(45)]
    assert_pinned(outcomes(cases), PASSING_RANDOM)


def test_fallback_is_exact_where_the_npu_would_move_integers():
    """Scales computed in float16 move codes, and the library loses the fill of padded integers."""
    cases = node_cases("^test_(dynamicquantizelinear|pack_uint32).*expanded")
    assert {outcome.status for outcome in run_cases([QNN], cases, tolerance=1e-2)} == {"passed"}
