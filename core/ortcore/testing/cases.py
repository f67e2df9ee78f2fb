"""The node test cases that the onnx package defines."""

import functools
import os
import pickle
import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx

# Names a private folder in which to keep the cases, which take many seconds to generate.
CACHE_VARIABLE = "ORTCORE_TEST_CACHE"

_RANDOM = "its expected value depends on a random generator"
# Cases with no definite answer, and why.
LEFT_OUT: Mapping[str, str] = {
    **{
        f"test_bernoulli{form}{expanded}": _RANDOM
        for form in ("", "_double", "_seed")
        for expanded in ("", "_expanded")
    },
    **{
        f"test_training_dropout{form}": _RANDOM
        for form in ("", "_default", "_default_mask", "_mask")
    },
    **{
        f"test_logsoftmax_small_log_probability_float{bits}_axis_{axis}_expanded{form}": (
            "the expansion itself underflows, so no runtime can give the expected value"
        )
        for bits in (16, 32, 64)
        for axis in (0, 1, -1)
        for form in ("", "_ver18")
    },
}


@dataclass(frozen=True)
class NodeCase:
    name: str
    model: bytes
    feed: dict[str, Any]
    expected: list[Any]
    rtol: float
    atol: float


def node_cases(pattern: str = "") -> list[NodeCase]:
    """The cases with a definite answer whose names match the regular expression."""
    return [c for c in _all_cases() if c.name not in LEFT_OUT and re.search(pattern, c.name)]


@functools.cache
def _all_cases() -> list[NodeCase]:
    folder = os.environ.get(CACHE_VARIABLE)
    if not folder:
        return _generate()
    path = Path(folder, f"node-cases-onnx{onnx.__version__}-numpy{np.__version__}.pickle")
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(f".{os.getpid()}")
        partial.write_bytes(pickle.dumps(_generate()))
        partial.replace(path)
    return pickle.loads(path.read_bytes())


def _generate() -> list[NodeCase]:
    from onnx.backend.test.loader import load_model_tests

    cases = []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for test in load_model_tests(kind="node"):
            assert test.model is not None and test.data_sets
            inputs, outputs = test.data_sets[0]
            feed = {port.name: _plain(value) for port, value in zip(test.model.graph.input, inputs)}
            model, expected = test.model.SerializeToString(), [_plain(value) for value in outputs]
            cases.append(NodeCase(test.name, model, feed, expected, test.rtol, test.atol))
    return cases


def _plain(value: Any) -> Any:
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return value if value is None or isinstance(value, dict) else np.asarray(value)
