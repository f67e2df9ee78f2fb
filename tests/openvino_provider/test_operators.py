"""The standard's cases, and a sample of the generated ones. docs/openvino.md has the long runs."""

import pytest

from ortcore.testing import node_cases, run_cases
from ortcore_openvino.provider import OpenVINOProvider
from tests.differential.judge import FAULTS
from tests.differential.registry import operators
from tests.differential.runner import Runner
from tests.openvino_provider import random_graphs
from tests.openvino_provider.support import OPENVINO

# Computed another way, dynamic quantization would differ from NumPy's by design.
AS_WRITTEN = OPENVINO, {"fuse_dynamic_quantization": False}


def test_node_cases_pass_or_are_refused():
    # The expanded forms take most of the time, and repeat the same few operators.
    cases = [c for n, c in enumerate(node_cases()) if "_expanded" not in c.name or n % 25 == 0]
    outcomes = run_cases([OPENVINO], cases, strict=True, tolerance=1e-4)
    assert [(o.name, o.detail) for o in outcomes if o.status not in ("passed", "declined")] == []
    assert sum(outcome.status == "passed" for outcome in outcomes) >= 0.6 * len(outcomes)


def test_generated_nodes_agree_with_numpy():
    claimed = {op_type for _, op_type in OpenVINOProvider.operators()}
    chosen = [name for name in operators() if name.rpartition(".")[2] in claimed]
    with Runner([AS_WRITTEN], tolerance=1e-4) as runner:
        verdicts = list(runner.run(chosen, range(4)))
    assert [str(verdict) for verdict in verdicts if verdict.status in FAULTS] == []
    assert sum(verdict.status == "agreed" for verdict in verdicts) > len(verdicts) / 2


@pytest.mark.filterwarnings("ignore::ortcore.errors.FallbackWarning")
@pytest.mark.parametrize("seed", range(30))
def test_random_graphs_agree_with_numpy(seed):
    assert random_graphs.fault(seed) is None
