"""Samples of `python -m tests.random_graphs` and `python -m tests.differential`."""

import pytest

from ortcore.plugin import composed_kernels
from tests.differential import judge as differential
from tests.plugins.webgpu.support import provider
from tests.random_graphs.judge import judge

pytestmark = pytest.mark.usefixtures("driver")


def test_random_graphs_are_right_with_no_fallback(level, counts):
    first = 0 if level == "device" else 15
    verdicts = [judge(seed, [provider(level)]) for seed in range(first, first + 15)]
    assert [str(verdict) for verdict in verdicts if verdict.status != "right"] == []
    assert counts()["dispatches"], "every node went to the CPU"


@pytest.mark.parametrize("op_type", sorted({kernel.op_type for kernel in composed_kernels}))
def test_a_composed_operator_agrees_with_numpy(op_type):
    verdicts = [differential.judge(op_type, seed, [provider("baseline")]) for seed in range(4)]
    assert [verdict for verdict in verdicts if verdict.status not in ("agreed", "declined")] == []
