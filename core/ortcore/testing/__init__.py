"""Test a provider: ONNX's node cases, and the contract that every provider keeps.

`ProviderContract` is in `ortcore.testing.contract`, which needs pytest.
"""

from ortcore.testing.cases import LEFT_OUT, NodeCase, node_cases
from ortcore.testing.compare import assert_close, mismatch
from ortcore.testing.models import make_model, open_session, run_model
from ortcore.testing.runner import Outcome, run_case, run_cases

__all__ = [
    "LEFT_OUT",
    "NodeCase",
    "Outcome",
    "assert_close",
    "make_model",
    "mismatch",
    "node_cases",
    "open_session",
    "run_case",
    "run_cases",
    "run_model",
]
