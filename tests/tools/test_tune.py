"""Tuning, against a clock that says the coarse setting is fastest."""

import types

import onnxruntime
import pytest
from onnx.helper import make_node

from ortcore import discovery, errors
from ortcore.plugin import hookimpl
from ortcore.testing import make_model, run_model
from ortcore.tools import tune as tuning
from ortcore.tools.error import relative_error
from tests.tools.faulty import Rounding

CPU = "CPUExecutionProvider"


@pytest.fixture(autouse=True)
def rounding_plugin(monkeypatch):
    clock = types.SimpleNamespace(seconds=1.0)

    class Timed(Rounding):
        def perturb(self, node, result):
            clock.seconds = 0.5 if self.options.coarse else 1.0
            return super().perturb(node, result)

    def time_calls(call, *_):
        clock.seconds = 1.0
        call()
        return [clock.seconds]

    plugin = types.ModuleType("rounding")
    plugin.ortcore_providers = hookimpl(lambda: [Timed])
    monkeypatch.setenv("ORTCORE_PLUGINS", "rounding")
    monkeypatch.setattr(tuning, "time_calls", time_calls)
    monkeypatch.setattr(tuning, "warm_up", lambda *_: None)
    discovery.register_plugin("rounding", plugin)
    yield
    discovery.unregister_plugin("rounding")


def test_by_default_nothing_inexact_is_chosen(perceptron, feed):
    trials = []
    assert tuning.tune(perceptron, [feed], on_trial=trials.append) == [CPU]
    assert [trial.error > 1e-3 for trial in trials] == [False, False, True, False]


def test_the_fastest_within_the_tolerance_is_chosen(perceptron, feed):
    assert tuning.tune(perceptron, [feed], 0.5) == [(Rounding.name, {"coarse": True})]


def test_sensitive_nodes_stay_in_float32(perceptron, feed):
    providers = tuning.tune(perceptron, [feed], 1e-2)
    assert providers[0][1]["fp32_nodes"] == ["product2", "tanh2"]
    peer = onnxruntime.InferenceSession(perceptron.SerializeToString()).run(None, feed)
    assert 1e-4 < relative_error(run_model(perceptron, feed, providers), peer) <= 1e-2


def test_the_environments_providers_do_not_replace_the_candidates(perceptron, feed, monkeypatch):
    monkeypatch.setenv("ORTCORE_PROVIDERS", "NumPyExecutionProvider")
    assert tuning.tune(perceptron, [feed], 0.5) == [(Rounding.name, {"coarse": True})]


def test_a_random_model_keeps_the_default(feed):
    model = make_model([make_node("RandomNormalLike", ["x"], ["y"])], feed)
    with pytest.warns(errors.OrtcoreWarning, match="differ from run to run"):
        assert tuning.tune(model, [feed], 0.1) == [CPU]


@pytest.mark.parametrize(("feeds", "message"), [([], "at least one"), ([{"z": 1}], "missing")])
def test_bad_feeds_are_errors(perceptron, feeds, message):
    with pytest.raises(errors.InvalidArgument, match=message):
        tuning.tune(perceptron, feeds)
