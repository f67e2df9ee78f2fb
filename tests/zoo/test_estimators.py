"""The part of the zoo that needs no PyTorch, with a free batch size and with the largest fixed."""

import pytest

from tests.zoo.runner import Runner

for library in ("lightgbm", "onnxmltools", "onnxruntime", "skl2onnx", "xgboost"):
    pytest.importorskip(library)

from tests.zoo.estimators import table  # noqa: E402

CASES = [case for case in table.cases() if case.name.endswith(("free", "fixed150"))]


@pytest.fixture(scope="module")
def runner(tmp_path_factory):
    with Runner(tmp_path_factory.mktemp("zoo"), ["CPUExecutionProvider"]) as runner:
        yield runner


def test_each_case_has_a_name_of_its_own():
    assert len({case.name for case in CASES}) == len(CASES)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_estimator(case, runner):
    verdict = runner.run(case)
    if verdict.status == "excluded":
        pytest.skip(verdict.detail)
    assert not verdict.failed, f"{verdict.status}: {verdict.detail}"
