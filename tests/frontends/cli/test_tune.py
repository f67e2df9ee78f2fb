"""Tuning, against a clock that says the coarse setting is fastest."""

import types
from dataclasses import dataclass

import onnxruntime
import pytest
from onnx.helper import make_node

from ortcore import errors
from ortcore.planning import discovery
from ortcore.plugin import MixedPrecision, ProviderOptions, hookimpl
from ortcore.testing import make_model, run_model
from ortcore_cli.tools import tune as tuning
from ortcore_cli.tools.error import relative_error
from ortcore_cli.tools.setup import Setup
from tests.frontends.cli.faulty import Rounding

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
    yield clock, Timed
    discovery.unregister_plugin("rounding")


def test_by_default_nothing_inexact_is_chosen(perceptron, feed):
    trials = []
    assert tuning.tune(perceptron, [feed], on_trial=trials.append) == [CPU]
    assert [trial.error > 1e-3 for trial in trials] == [False, False, True]


def test_the_fastest_within_the_tolerance_is_chosen(perceptron, feed):
    assert tuning.tune(perceptron, [feed], 0.5) == [(Rounding.name, {"coarse": True})]


def test_sensitive_nodes_stay_in_float32(perceptron, feed):
    providers = tuning.tune(perceptron, [feed], 1e-2)
    assert providers[0][1]["fp32_nodes"] == ["product2", "tanh2"]
    peer = onnxruntime.InferenceSession(perceptron.SerializeToString()).run(None, feed)
    assert 1e-4 < relative_error(run_model(perceptron, feed, providers), peer) <= 1e-2


@pytest.fixture
def quantizing(rounding_plugin, monkeypatch):
    """Each product in "int8" saves a tenth of the time, and scales its result by `factors`."""
    (clock, kind), factors = rounding_plugin, {}

    def perturb(self, node, result):
        if node.op_type not in self.options.int8_ops and node.name not in self.options.int8_nodes:
            return result
        clock.seconds -= 0.1
        return result * factors.get(node.name, 1.0001)

    monkeypatch.setattr(kind, "perturb", perturb)
    monkeypatch.setattr(kind, "tunings", lambda: [{"int8_ops": ["MatMul"]}])
    return factors


def test_only_the_products_that_tolerate_it_are_quantized(perceptron, feed, quantizing):
    assert tuning.tune(perceptron, [feed], 1e-2) == [(Rounding.name, {"int8_ops": ["MatMul"]})]
    quantizing["product2"] = 1.02
    ((_, options),) = providers = tuning.tune(perceptron, [feed], 1e-2)
    assert sorted(options["int8_nodes"]) == ["product0", "product1", "product3"]
    peer = onnxruntime.InferenceSession(perceptron.SerializeToString()).run(None, feed)
    assert relative_error(run_model(perceptron, feed, providers), peer) <= 1e-2


def test_a_provider_names_its_own_precision_options(perceptron, feed, rounding_plugin, monkeypatch):
    @dataclass(frozen=True, kw_only=True)
    class Options(ProviderOptions):
        coarse: bool = False
        spare: tuple[str, ...] = ()
        mixed_precision = MixedPrecision(exact_nodes="spare", exact_label="full width")
        fp32_nodes = property(lambda self: self.spare)  # What `Rounding` reads.

    monkeypatch.setattr(rounding_plugin[1], "Options", Options)
    trials = []
    ((_, options),) = tuning.tune(perceptron, [feed], 1e-2, on_trial=trials.append)
    assert options == {"coarse": True, "spare": ["product2", "tanh2"]}
    assert "2 of 8 nodes in full width" in [trial.note for trial in trials]


@pytest.mark.usefixtures("quantizing")
def test_int8_is_not_tried_without_weights(feed):
    trials, model = [], make_model([make_node("Tanh", ["x"], ["y"])], feed)
    tuning.tune(model, [feed], 0.1, on_trial=trials.append)
    assert "int8" not in str(trials)


def test_a_slow_spell_of_the_machine_does_not_decide(perceptron, feed, monkeypatch):
    trials, time_calls = [], tuning.time_calls

    def slow_after_the_default(*arguments):
        return [seconds * (2.5 if trials else 1) for seconds in time_calls(*arguments)]

    monkeypatch.setattr(tuning, "time_calls", slow_after_the_default)
    chosen = tuning.tune(perceptron, [feed], 0.5, on_trial=trials.append)
    assert chosen == [(Rounding.name, {"coarse": True})]


def test_of_equally_fast_candidates_the_most_exact_is_chosen(perceptron, feed):
    tuner = tuning.Tuner(Setup.parse(perceptron, None), [feed], 0.1)
    rows = [(1.0, 0), (0.5, 0.09), (0.51, 0.01), (0.6, 0.001), (0.1, 0.2)]
    trials = [tuning.Trial([], seconds, error) for seconds, error in rows]
    assert tuner.choose(trials) is trials[2]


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
