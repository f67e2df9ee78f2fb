"""Samples of the three long checks. docs/coreml.md has the commands for all of each."""

import functools
import os
from pathlib import Path

import onnx
import pytest

from ortcore.testing import node_cases, run_case
from ortcore_coreml.provider import CoreMLProvider
from tests.differential.judge import FAULTS, judge
from tests.plugins.coreml.cases import FORMS, in_form
from tests.plugins.coreml.generated import built_operators
from tests.plugins.coreml.mac import NAME

pytestmark = pytest.mark.usefixtures("mac")

# All of the cases take several minutes.
RUNS_ALL = bool(os.environ.get("ORTCORE_ALL_CASES"))
UNEXPANDED = "^(?!.*expanded)"
PINS = {form: f"passing_cases_{form}.txt" for form in FORMS}


def rejected(results):
    """A builder that knows Core ML's limits gives its own reason, so these are its bugs."""
    return [str(result) for result in results if "coremltools" in result.detail]


@functools.cache
def case_of_each_operator():
    """A pinned case, by operator. Some operators pass only with constant operands."""
    found = {}
    for form in FORMS:
        pinned = set(Path(__file__).with_name(PINS[form]).read_text().split())
        for case in node_cases(UNEXPANDED):
            if case.name in pinned:
                last = onnx.load_from_string(case.model).graph.node[-1]
                found.setdefault(last.op_type, (form, case))
    return found


def sample(form):
    spread = node_cases(UNEXPANDED)[FORMS.index(form) :: 12]
    chosen = (case for own, case in case_of_each_operator().values() if own == form)
    return {case.name: case for case in (*spread, *chosen)}.values()


@pytest.mark.timeout(3600 if RUNS_ALL else 600)
@pytest.mark.parametrize("form", FORMS)
def test_no_node_case_is_wrong_and_the_pinned_ones_pass(form, assert_pinned):
    cases = node_cases("" if form == "given" else UNEXPANDED) if RUNS_ALL else sample(form)
    outcomes = [run_case(in_form(case, form), [NAME], strict=True) for case in cases]
    assert_pinned(outcomes, PINS[form])
    assert rejected(outcomes) == []


def test_every_operator_has_a_pinned_case():
    built = {op_type for domain, op_type in CoreMLProvider.operators() if not domain}
    assert built - case_of_each_operator().keys() == set()


def test_generated_nodes():
    verdicts = [judge(op_type, seed, [NAME]) for op_type in built_operators() for seed in range(3)]
    assert [str(verdict) for verdict in verdicts if verdict.status in FAULTS] == []
    assert rejected(verdicts) == []
    assert sum(verdict.status == "agreed" for verdict in verdicts) > len(verdicts) / 3


@pytest.mark.parametrize("name", ["minilm", "resnet50"])
def test_a_real_model_is_one_package_for_two_batch_sizes(name, request, exported, tmp_path):
    pytest.importorskip("onnxruntime", reason="ONNX Runtime is the oracle")
    from tests.plugins.coreml.models import TOLERANCE, errors, feeds_for

    path = request.getfixturevalue(name) if name == "minilm" else exported(name)
    assert all(error <= TOLERANCE for error in errors(path, feeds_for(name), tmp_path))
