"""The framework notices each kind of fault."""

import os

import numpy as np
import pytest

from ortcore.plugin import KernelProvider, KernelRegistry
from tests.core.fakes import HidesItsBug, fake
from tests.differential import judge
from tests.differential.registry import generate
from tests.differential.runner import Runner

SEEDS = range(30)


class Faulty(KernelProvider):
    name = "Faulty"
    kernels = KernelRegistry({"": 29})
    kernels.register("Floor")(lambda x: np.asarray(np.ceil(x)))
    kernels.register("Neg")(lambda x: np.negative(x, out=x))
    kernels.register("Gather")(
        lambda x, at, *, axis: np.asarray(x.take(at, axis, mode="clip"), x.dtype)
    )
    kernels.register("Abs")(lambda x: os._exit(1))


def details(op_type, status, providers=(Faulty,)):
    verdicts = [judge.judge(op_type, seed, list(providers)) for seed in SEEDS]
    return " ".join(verdict.detail for verdict in verdicts if verdict.status == status)


@pytest.mark.parametrize(
    ("op_type", "status", "detail"),
    [
        ("Floor", "wrong", "differ"),
        ("Neg", "error", "read-only"),
        ("Gather", "wrong", "invalid inputs gave an answer"),
        ("Ceil", "declined", "no kernel"),
    ],
)
def test_a_providers_fault_is_found(op_type, status, detail):
    assert detail in details(op_type, status)


@pytest.mark.parametrize("place", ["compile", "call"])
@pytest.mark.parametrize("strict", [False, True])
def test_a_bug_that_is_wrapped_as_a_refusal_is_an_error(place, strict):
    providers = [fake(HidesItsBug, place=place), *[judge.NUMPY] * (not strict)]
    verdicts = [judge.judge("Floor", seed, providers, strict=strict) for seed in range(6)]
    assert "declined" not in {verdict.status for verdict in verdicts}
    assert any(verdict.status == "error" and "TypeError" in verdict.detail for verdict in verdicts)


def test_a_crash_is_a_verdict():
    with Runner([Faulty]) as runner:
        assert [verdict.status for verdict in runner.run(["Abs"], [0])] == ["crashed"]


@pytest.mark.parametrize(("dissenting", "status"), [(1, "disputed"), (2, "wrong")])
def test_numpy_must_agree_with_an_oracle(monkeypatch, dissenting, status):
    for name in list(judge.ORACLES)[:dissenting]:
        monkeypatch.setitem(judge.ORACLES, name, lambda model, feed: [np.zeros(99)])
    assert judge.judge("Not", 0).status == status


def test_a_seed_always_gives_the_same_model():
    assert generate("Slice", 3)[1] == generate("Slice", 3)[1] != generate("Slice", 4)[1]
