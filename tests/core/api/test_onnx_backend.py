"""ONNX's own runner, unchanged. The node cases in full are run faster by each provider's tests."""

import re
import unittest
import warnings

import onnx.backend.test

import ortcore.backend

# Not loop16: the runner cannot compare a sequence that holds a scalar, whatever the backend.
SAMPLE = (
    r"test_(loop1[13]|scan|if|optional|sequence|strnorm|gradient|single_relu|cast_FLOAT_to).*_cpu"
)


def test_the_runner_passes_on_a_sample_of_each_kind_of_value():
    with warnings.catch_warnings(action="ignore"):
        kinds = onnx.backend.test.BackendTest(ortcore.backend, __name__).test_cases.values()
    tests = [kind(name) for kind in kinds for name in dir(kind) if re.fullmatch(SAMPLE, name)]
    result = unittest.TestSuite(tests).run(unittest.TestResult())
    assert result.testsRun > 40
    assert not result.errors + result.failures + result.skipped
