from ortcore.testing import node_cases, run_case
from tests.numpy_provider.one_node import NUMPY


def test_every_node_case_passes_at_its_own_tolerance():
    cases = node_cases()
    assert len(cases) >= 2200
    outcomes = (run_case(case, [NUMPY], strict=True) for case in cases)
    assert [outcome for outcome in outcomes if outcome.status != "passed"] == []
