"""A bug is never scored as a refusal, however a provider wraps it."""

import numpy as np
import pytest
from onnx.helper import make_node

from ortcore.testing import NodeCase, make_model, run_case
from tests.core.fakes import NUMPY, HidesItsBug, fake

FEED = {"x": np.float32([1, -2])}
MODEL = make_model([make_node("Neg", ["x"], ["y"])], FEED).SerializeToString()
CASE = NodeCase("neg", MODEL, FEED, [np.float32([-1, 2])], 0, 0)

pytestmark = [
    pytest.mark.parametrize("place", ["compile", "call"]),
    pytest.mark.parametrize("strict", [False, True]),
]


def outcome_with(bug, place, strict):
    provider = fake(HidesItsBug, bug=bug, place=place)
    return run_case(CASE, [provider] if strict else [provider, NUMPY], strict=strict)


@pytest.mark.parametrize("bug", [TypeError, IndexError, KeyError, AttributeError])
def test_a_wrapped_bug_is_an_error(bug, place, strict):
    outcome = outcome_with(bug, place, strict)
    assert outcome.status == "error"
    assert bug.__name__ in outcome.detail


def test_a_librarys_own_error_is_a_refusal(place, strict):
    assert outcome_with(RuntimeError, place, strict).status == ("declined" if strict else "passed")
