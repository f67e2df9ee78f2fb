from pathlib import Path

import onnx
import pytest

import ortcore.backend
from ortcore.planning.discovery import catalog
from ortcore.plugin import KernelRegistry
from ortcore.testing import assert_close, node_cases
from ortcore.testing.coverage import gaps, table

TESTED_ONNX = "1.24"
needs_tested_onnx = pytest.mark.skipif(
    not onnx.__version__.startswith(TESTED_ONNX + "."),
    reason=f"the kernels are written for onnx {TESTED_ONNX}: `python -m ortcore.testing.coverage`",
)


@needs_tested_onnx
def test_every_operator_version_has_a_kernel():
    assert gaps(catalog().last_resort.kernels) == []


def test_a_new_version_of_an_operator_is_a_gap():
    outdated = KernelRegistry({"": 13})
    outdated.register("Add")(abs)
    assert "ai.onnx Add version 14" in gaps(outdated)
    assert "ai.onnx Add version 13" not in gaps(outdated)


@needs_tested_onnx
def test_the_operator_table_is_current():
    page = (Path(__file__).parents[3] / "docs/operators.md").read_text(encoding="utf-8")
    lines = list(table())
    if lines[3] not in page.splitlines():
        pytest.skip("the table has columns for providers that are not installed here")
    assert page.endswith("\n".join(lines) + "\n"), "see the page for the command that updates it"


def test_the_backend_runs_models_and_lone_nodes():
    (case,) = node_cases("^test_add$")
    model, inputs = onnx.load_from_string(case.model), list(case.feed.values())
    assert_close(ortcore.backend.run_model(model, inputs), case.expected)
    assert_close(ortcore.backend.prepare(model).run(case.feed)["sum"], case.expected[0])
    assert_close(ortcore.backend.run_node(model.graph.node[0], inputs), case.expected)
    assert ortcore.backend.supports_device("CPU") and not ortcore.backend.supports_device("ABACUS")
