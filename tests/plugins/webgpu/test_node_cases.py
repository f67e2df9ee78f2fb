"""ONNX's node cases, strictly on the provider, with all that the device has."""

from pathlib import Path

import onnx
import pytest

from ortcore.testing import node_cases, run_case
from ortcore_webgpu.provider import WebGpuProvider
from tests.plugins.webgpu.support import provider

SHARDS = ("a", "b-c", "d-l", "m-r", "^a-r")
# No case is made of these alone, in a type that the provider takes.
_WITHOUT_A_CASE = {"SimplifiedLayerNormalization"}


def check_cases(assert_pinned, level, pattern):
    cases = node_cases(pattern)
    assert_pinned([run_case(case, [provider(level)], strict=True) for case in cases])


@pytest.mark.usefixtures("driver")
@pytest.mark.parametrize("letters", SHARDS)
def test_none_is_wrong_and_the_pinned_ones_pass(assert_pinned, letters):
    check_cases(assert_pinned, "device", f"^test_[{letters}]")


def test_every_operator_has_a_pinned_case():
    pinned = set(Path(__file__).with_name("passing_cases.txt").read_text().split())
    models = (onnx.load_from_string(case.model) for case in node_cases() if case.name in pinned)
    covered = {node.op_type for model in models for node in model.graph.node}
    claimed = {op_type for domain, op_type in WebGpuProvider.operators() if not domain}
    assert claimed - covered == _WITHOUT_A_CASE
