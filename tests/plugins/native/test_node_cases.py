"""ONNX's node cases and random graphs, strictly on the provider and before unreadable pages."""

from pathlib import Path

import pytest

from ortcore.testing import node_cases, run_cases
from tests.plugins.native import perturbed
from tests.plugins.native.conftest import guard_pages
from tests.plugins.native.support import NATIVE, NUMPY
from tests.random_graphs.judge import FAULTS, verdicts


# By the first letters of the cases' names, so that each stays within the time limit.
@pytest.mark.parametrize("letters", ["a", "b-l", "m-r", "^a-r"])
def test_none_is_wrong_and_the_pinned_ones_pass(assert_pinned, letters):
    cases = node_cases(f"^test_[{letters}]")
    assert_pinned(run_cases([NATIVE], cases, strict=True, setup=guard_pages))


def test_the_default_chain_passes_those_that_it_refuses():
    pinned = set(Path(__file__).with_name("passing_cases.txt").read_text().split())
    cases = [case for case in node_cases() if case.name not in pinned]
    outcomes = run_cases(["CPUExecutionProvider"], cases, setup=guard_pages)
    assert [outcome for outcome in outcomes if outcome.status != "passed"] == []


def test_random_graphs_are_right():
    found = list(verdicts(range(80), [NATIVE, NUMPY], guard_pages))
    assert [str(verdict) for verdict in found if verdict.status in FAULTS] == []


def test_spoilt_nodes_are_refused_or_right():
    found = perturbed.verdicts(range(2))
    assert [verdict for verdict in found if verdict[2] in perturbed.FAULTS] == []
