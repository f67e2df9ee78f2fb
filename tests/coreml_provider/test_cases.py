"""Samples of the three long checks. docs/coreml.md has the commands for all of each."""

import pytest

from ortcore.testing import node_cases, run_case
from tests.coreml_provider.cases import FORMS, in_form
from tests.coreml_provider.generated import built_operators
from tests.coreml_provider.mac import NAME
from tests.differential.judge import FAULTS, judge

pytestmark = pytest.mark.usefixtures("mac")


@pytest.mark.parametrize("form", FORMS)
def test_node_cases(form):
    cases = node_cases("^(?!.*expanded)")[FORMS.index(form) :: 9]
    outcomes = [run_case(in_form(case, form), [NAME], strict=True) for case in cases]
    assert [outcome for outcome in outcomes if outcome.status not in ("passed", "declined")] == []
    assert sum(outcome.status == "passed" for outcome in outcomes) > len(cases) / 3


def test_generated_nodes():
    verdicts = [judge(op_type, seed, [NAME]) for op_type in built_operators() for seed in range(3)]
    assert [str(verdict) for verdict in verdicts if verdict.status in FAULTS] == []
    assert sum(verdict.status == "agreed" for verdict in verdicts) > len(verdicts) / 3


@pytest.mark.parametrize("name", ["minilm", "resnet50"])
def test_a_real_model_is_one_package_for_two_batch_sizes(name, request, exported, tmp_path):
    pytest.importorskip("onnxruntime", reason="ONNX Runtime is the oracle")
    from tests.coreml_provider.models import TOLERANCE, errors, feeds_for

    path = request.getfixturevalue(name) if name == "minilm" else exported(name)
    assert all(error <= TOLERANCE for error in errors(path, feeds_for(name), tmp_path))
