"""ONNX's node cases, strictly on the provider."""

from pathlib import Path

import onnx
import pytest

from ortcore.testing import node_cases, run_case
from ortcore_cuda.provider import CudaProvider
from tests.plugins.cuda.support import CUDA

# By the first letters of the cases' names, so that several processes can share them.
SHARDS = ("a", "b-c", "d-l", "m-r", "^a-r")
# No case is made of these alone.
_WITHOUT_A_CASE = {"SimplifiedLayerNormalization"}


@pytest.mark.usefixtures("gpu")
@pytest.mark.parametrize("letters", SHARDS)
def test_none_is_wrong_and_the_pinned_ones_pass(assert_pinned, letters):
    outcomes = [run_case(case, [CUDA], strict=True) for case in node_cases(f"^test_[{letters}]")]
    assert_pinned(outcomes)
    # What is claimed must also run.
    assert [o for o in outcomes if "declined a call" in o.detail] == []


def test_every_operator_has_a_pinned_case():
    pinned = set(Path(__file__).with_name("passing_cases.txt").read_text().split())
    models = (onnx.load_from_string(case.model) for case in node_cases() if case.name in pinned)
    covered = {node.op_type for model in models for node in model.graph.node}
    claimed = {op_type for domain, op_type in CudaProvider.operators() if not domain}
    assert claimed - covered == _WITHOUT_A_CASE
