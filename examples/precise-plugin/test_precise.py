from ortcore.testing import node_cases, run_cases
from ortcore.testing.contract import ProviderContract


class TestContract(ProviderContract):
    provider = "PreciseExecutionProvider"


def test_onnx_node_cases():
    outcomes = run_cases(["PreciseExecutionProvider"], node_cases("matmul|softmax"), strict=True)
    assert {outcome.status for outcome in outcomes} == {"passed", "declined"}
