"""Operators against ONNX's node cases and against random ones. None may be wrong or crash."""

import numpy as np
import pytest

from ortcore.testing import node_cases, run_cases
from tests.qnn_provider.random_cases import random_case
from tests.qnn_provider.random_networks import random_network
from tests.qnn_provider.random_nodes import MAKERS
from tests.qnn_provider.support import QNN

# Where the library, used in the plain way, crashes or is wrong.
KNOWN_FAULTS = (
    r"averagepool_2d_(pads|same|precomputed_pads|ceil_last)|convtranspose|top_k|single_class"
    r"|softmax_large_number|exclude_outside|pytorch_half_pixel|edge_pad|gemm_high_rank"
)


def share_passed(cases, tolerance=0.0):
    outcomes = run_cases([QNN], cases, strict=True, tolerance=tolerance)
    assert [outcome for outcome in outcomes if outcome.status not in ("passed", "declined")] == []
    return np.mean([outcome.status == "passed" for outcome in outcomes])


def test_onnxs_node_cases():
    """A sample, for time's sake. docs/qnn.md has the command that runs them all."""
    assert share_passed([*node_cases()[::5], *node_cases(KNOWN_FAULTS)], 1e-2) > 0.5


def test_random_float_operators():
    assert share_passed([random_case(name, seed) for name in MAKERS for seed in range(14)]) > 0.9


@pytest.mark.parametrize("activations", [np.uint8, np.uint16])
def test_random_quantized_operators(activations):
    cases = [random_case(name, seed, activations) for name in MAKERS for seed in range(20, 25)]
    assert share_passed(cases) > 0.9


def test_random_networks():
    kinds = (None, np.uint8, np.uint16)
    assert share_passed([random_network(seed, kinds[seed % 3]) for seed in range(45)]) > 0.9


def test_fallback_is_exact_where_the_npu_would_move_integers():
    """Scales computed in float16 move codes, and the library loses the fill of padded integers."""
    cases = node_cases("^test_(dynamicquantizelinear|pack_uint32).*expanded")
    assert {outcome.status for outcome in run_cases([QNN], cases, tolerance=1e-2)} == {"passed"}
