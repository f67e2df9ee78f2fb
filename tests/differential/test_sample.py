"""A few seeds of every generator. `python -m tests.differential` runs many."""

import pytest

from tests.differential.judge import FAULTS
from tests.differential.registry import operators
from tests.differential.runner import Runner

SEEDS = range(6)


@pytest.fixture(scope="module")
def runner():
    pytest.importorskip("onnxruntime", reason="ONNX Runtime is one of the oracles")
    with Runner() as runner:
        yield runner


@pytest.mark.parametrize("op_type", operators())
def test_numpy_agrees_with_the_oracles(runner, op_type):
    verdicts = list(runner.run([op_type], SEEDS))
    assert [str(verdict) for verdict in verdicts if verdict.status in FAULTS] == []
    assert {"agreed", "disputed"} & {verdict.status for verdict in verdicts}, "nothing was compared"
