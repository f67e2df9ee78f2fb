"""The standard's cases, and a sample of the generated ones. docs/openvino.md has the long runs."""

from collections import Counter

from ortcore.testing import node_cases, run_cases
from ortcore_openvino.provider import OpenVINOProvider
from tests.differential.judge import FAULTS
from tests.differential.registry import operators
from tests.differential.runner import Runner
from tests.plugins.openvino.support import OPENVINO
from tests.random_graphs import judge


def test_node_cases_pass_or_are_refused(assert_pinned, request):
    # The expanded forms take most of the time, and repeat the same few operators.
    step = 1 if request.config.getoption("--repin") else 25
    cases = [c for n, c in enumerate(node_cases()) if "_expanded" not in c.name or n % step == 0]
    assert_pinned(run_cases([OPENVINO], cases, strict=True, tolerance=1e-4))


def test_generated_nodes_agree_with_numpy():
    claimed = {op_type for _, op_type in OpenVINOProvider.operators()}
    chosen = [name for name in operators() if name.rpartition(".")[2] in claimed]
    with Runner([OPENVINO], tolerance=1e-4) as runner:
        verdicts = list(runner.run(chosen, range(4)))
    assert [str(verdict) for verdict in verdicts if verdict.status in FAULTS] == []
    assert sum(verdict.status == "agreed" for verdict in verdicts) > len(verdicts) / 2


def test_random_graphs_are_right():
    verdicts = list(judge.verdicts(range(250), [OPENVINO]))
    assert [str(v) for v in verdicts if v.status in judge.FAULTS or "to compile" in v.detail] == []
    # The others have a call with NaN where OpenVINO cannot keep it, or a large integer.
    assert Counter(verdict.status for verdict in verdicts)["right"] > 0.9 * len(verdicts)
