"""`ortcore explain` shows what would run."""

import html
import json
from pathlib import Path
from types import ModuleType

import onnx
import pytest

from ortcore.planning.discovery import register_plugin, unregister_plugin
from ortcore.plugin import Declined, Needs, hookimpl
from tests.core.api.support import counting_loop, parse
from tests.core.fakes import NUMPY, FailingCompiler, Fake, count, fake

pytestmark = pytest.mark.usefixtures("files")


@pytest.fixture
def explain(command):
    """The JSON report for these providers and NumPy, checked against the page and the text."""
    offered, plugin = [], ModuleType("fakes")
    plugin.ortcore_providers = hookimpl(lambda: offered)
    register_plugin("fakes", plugin)

    def run(*providers, more=""):
        offered.extend(providers)
        names = ",".join([*(provider.name for provider in providers), NUMPY])
        line = f"explain model.onnx --providers {names} {more}"
        report = command(f"{line} --json --html page.html")
        page, text = html.unescape(Path("page.html").read_text("utf-8")), command(line)
        for number, part in enumerate(report["partitions"], 1):
            facts = [f"{number}. {part['provider']}", *part["notes"], *report["notes"]]
            facts += [entry["reason"] for entry in report["declined"]]
            assert all(fact in page and fact in text for fact in facts)
        assert all(node["name"] in page for node in report["control_flow"])
        return report

    yield run
    unregister_plugin("fakes")


def placement(report):
    return {(p["provider"], n["op_type"]) for p in report["partitions"] for n in p["nodes"]}


def declining(self, inner, inputs, run):
    raise Declined("it never works")


@pytest.mark.parametrize("needs", Needs)
@pytest.mark.parametrize("more", ["", "--shape rows=3"])
def test_what_fails_to_compile_is_shown_where_it_runs(explain, needs, more):
    failing = fake(FailingCompiler, broken=("Tanh",), blames=True, needs=needs)
    report = explain(failing, more=more)
    assert placement(report) == {(failing.name, "MatMul"), (NUMPY, "Tanh")}
    assert {entry["code"] for entry in report["declined"]} == {"compile"}
    assert f"'x' [{3 if more else 1}, 16]" in report["notes"][0]


@pytest.mark.parametrize("more", ["", "--input x.npy"])
def test_a_partition_that_declines_the_call_is_shown_where_it_runs(explain, more):
    report = explain(fake(execute=declining), more=more)
    assert placement(report) == {(NUMPY, "MatMul"), (NUMPY, "Tanh")}
    assert [(e["code"], e["reason"]) for e in report["declined"]] == [("call", "it never works")]


def test_a_provider_whose_device_is_elsewhere_is_planned_and_the_others_compile(explain):
    absent = fake(
        ops={"MatMul"},
        unavailable=classmethod(lambda _: "no such device"),
        cannot_compile=classmethod(lambda _: None),
    )
    report = explain(absent, fake(FailingCompiler, broken=("Tanh",)))
    assert placement(report) == {(absent.name, "MatMul"), (NUMPY, "Tanh")}
    assert "no such device" in report["partitions"][0]["notes"][0] and not absent.events
    assert report["notes"][0] == f"No call was made: {absent.name} cannot run here."


@pytest.mark.parametrize(
    ("model", "why"),
    [
        (counting_loop(), "never end"),
        (parse("g (float[1048576, 1048576] x) => (float y) { y = ReduceSum(x) }"), "much memory"),
        (parse("g (seq(float) x) => (int64 y) { y = SequenceLength(x) }"), "at random"),
    ],
)
def test_no_call_is_made_where_random_inputs_are_unsound(explain, model, why):
    onnx.save(model, "model.onnx")
    report = explain(provider := fake())
    assert why in report["notes"][0] and "Only a call shows" in report["notes"][1]
    assert not count(provider, "call")


def test_inputs_that_the_model_cannot_take_move_no_partition(explain):
    graph = "g (float[n] x) => (float[2, 2] y) <int64[2] s = {2, 2}> { y = Reshape(x, s) }"
    onnx.save(parse(graph), "model.onnx")
    report = explain(fake(needs=Needs.SHAPES, execute=declining))
    assert placement(report) == {(Fake.name, "Reshape")} and not report["declined"]
    assert "random inputs failed" in report["notes"][0]
    assert "compiled at the first call" in report["partitions"][0]["notes"][0]


def test_a_dimension_keeps_its_size_in_an_input_that_stays_free(explain):
    onnx.save(parse("g (float[n, k] x) => (float[n, k] y) { y = Neg(x) }"), "model.onnx")
    assert "'x' [5, 1]" in json.dumps(explain(more="--shape n=5")["notes"])


def test_it_writes_nothing(explain):
    explain(more="--config ep.context_enable=1 --config debug.dump_dir=values")
    assert {path.name for path in Path().iterdir()} == {"model.onnx", "x.npy", "page.html"}
