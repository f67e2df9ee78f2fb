"""ONNX's node cases, strictly on the provider."""

import onnx

from ortcore.testing import node_cases, run_case
from ortcore_cuda import borrowed
from ortcore_cuda.provider import CudaProvider
from tests.cuda_provider.support import CUDA

# No case is made of these alone.
_WITHOUT_A_CASE = {"SimplifiedLayerNormalization"}


def test_no_case_is_wrong_and_every_operator_has_one_that_passes(machine):
    # Expansions only repeat other operators, and building their many kernels takes half a minute.
    cases = [case for case in node_cases() if "expanded" not in case.name or "fp16" in case.name]
    outcomes = [run_case(case, [CUDA], strict=True) for case in cases]
    assert [o for o in outcomes if o.status not in ("passed", "declined")] == []
    # What is claimed must also run: a kernel that CuPy rejects would show as a declined call.
    assert [o for o in outcomes if "declined a call" in o.detail] == []

    passed = [case for case, outcome in zip(cases, outcomes) if outcome.status == "passed"]
    covered = {node.op_type for c in passed for node in onnx.load_from_string(c.model).graph.node}
    claimed = {op_type for domain, op_type in CudaProvider.operators() if not domain}
    assert claimed >= borrowed.OPERATORS
    assert claimed - covered == _WITHOUT_A_CASE
