"""Plugins, the providers list and the CPU chain."""

import dataclasses
import os
import subprocess
import sys
import types
import warnings

import numpy as np
import pytest
from onnx.helper import make_node

import ortcore
from ortcore import errors
from ortcore.planning import discovery, selection
from ortcore.planning.inventory import local_inventory
from ortcore.plugin import ProviderOptions, hookimpl
from ortcore.testing import make_model, open_session
from tests.core.fakes import NUMPY, fake, layout

CPU = "CPUExecutionProvider"
MODEL = make_model(
    [make_node("Neg", ["x"], ["n"]), make_node("Relu", ["n"], ["y"])], {"x": np.float32([1])}
)


@pytest.fixture
def install(monkeypatch):
    """Leaves the NumPy plugin and, as plugin "fake", the providers given."""
    monkeypatch.setenv("ORTCORE_PLUGINS", "fake")
    selection._warn_once.cache_clear()

    def register(*providers):
        plugin = types.ModuleType("fake")
        plugin.ortcore_providers = hookimpl(lambda: providers)
        discovery.register_plugin("fake", plugin)

    yield register
    discovery.unregister_plugin("fake")


def test_the_cpu_chain_is_the_first_volunteer_then_numpy(install):
    install(fake(name="Slow", cpu_chain_rank=2), fake(name="Fast", cpu_chain_rank=1, ops={"Neg"}))
    session = open_session(MODEL)
    assert session.get_providers() == [CPU]
    assert layout(session) == [("Fast", ["Neg"]), ("NumPy", ["Relu"])]
    assert local_inventory()["cpu_chain"] == ["Fast", NUMPY]
    assert selection.available_providers() == ["Fast", "Slow", NUMPY, CPU]


def test_options_select_the_volunteer_that_has_them_all(install):
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Other(ProviderOptions):
        width: int = 0

    install(fake(name="Slow", cpu_chain_rank=2), fake(name="Fast", cpu_chain_rank=1, Options=Other))
    for options, leader in [({"level": 0}, "Slow"), ({"width": 1}, "Fast"), ({}, "Fast")]:
        assert layout(open_session(MODEL, [(CPU, options)])) == [(leader, ["Neg", "Relu"])]
    with pytest.raises(errors.InvalidArgument, match="Fast lacks level; Slow lacks width"):
        open_session(MODEL, [(CPU, {"level": 0, "width": 1})])


def test_a_later_volunteer_is_missed_only_if_its_options_are_given(install):
    missing = classmethod(lambda cls: "install the fake extra")
    first = fake(name="Fast", cpu_chain_rank=1, Options=ProviderOptions)
    install(first, fake(name="Slow", cpu_chain_rank=2, unavailable=missing))
    with warnings.catch_warnings(action="error"):
        open_session(MODEL)
    with pytest.warns(errors.FallbackWarning, match="without Slow: install the fake extra"):
        assert layout(open_session(MODEL, [(CPU, {"level": 0})]))[0][0] == "Fast"


def test_a_listed_volunteer_keeps_the_others_out_of_the_chain(install):
    install(fake(name="Slow", cpu_chain_rank=2, ops={"Neg"}), fake(name="Fast", cpu_chain_rank=1))
    assert layout(open_session(MODEL, ["Slow"])) == [("Slow", ["Neg"]), ("NumPy", ["Relu"])]


def test_the_chain_leaves_out_a_provider_listed_for_the_same_device(install):
    install(fake(name="Fast", cpu_chain_rank=1))
    session = open_session(MODEL, [("Fast", {"exclude_ops": "Relu"})])
    assert session.get_providers() == ["Fast", CPU]
    assert layout(session) == [("Fast", ["Neg"]), ("NumPy", ["Relu"])]


def test_the_chain_keeps_a_provider_listed_for_another_device(install):
    def start(self, options):
        super(kind, self).__init__(options)
        self.device = "GPU" if options.level else "CPU"

    install(kind := fake(name="Fast", cpu_chain_rank=1, __init__=start))
    session = open_session(MODEL, [("Fast", {"level": 1, "exclude_ops": "Relu"})])
    assert [part.device for part in session.explain().partitions] == ["GPU", "CPU"]


def test_the_chain_passes_options_on_and_names_the_valid_ones(install):
    install(fake(name="Fast", cpu_chain_rank=1))
    options = {"exclude_ops": "Relu", "arena_extend_strategy": "kSameAsRequested"}
    assert layout(open_session(MODEL, [(CPU, options)]))[1] == ("NumPy", ["Relu"])
    with pytest.raises(errors.InvalidArgument, match=r"'levle'.*level"):
        open_session(MODEL, [(CPU, {"levle": 1})])


def test_within_the_chain_small_partitions_go_to_a_neighbour(install):
    install(fake(name="Fast", cpu_chain_rank=1, ops={"Neg"}, worthwhile=lambda self, nodes: False))
    session = open_session(MODEL)
    assert layout(session) == [("NumPy", ["Neg", "Relu"])]
    assert any("too small" in entry.reason for entry in session.explain().declined)


def test_a_missing_volunteer_warns_once_with_the_cure(install):
    install(fake(cpu_chain_rank=1, unavailable=classmethod(lambda cls: "install the fake extra")))
    with pytest.warns(errors.FallbackWarning, match="install the fake extra"):
        open_session(MODEL)
    with warnings.catch_warnings(action="error"):
        open_session(MODEL)


def will_not_start(self, options):
    raise errors.EPFail("the device is asleep")


@pytest.mark.parametrize(
    ("attributes", "reason"),
    [
        ({"name": "Other"}, "no installed plugin offers it"),
        ({"unavailable": classmethod(lambda cls: "install the SDK")}, "install the SDK"),
        ({"unavailable": classmethod(lambda cls: 1 / 0)}, "ZeroDivisionError"),
        ({"__init__": will_not_start}, "the device is asleep"),
        ({"contract_version": 99}, "version 99 of the plugin contract"),
    ],
)
def test_a_listed_provider_that_cannot_start_warns_or_in_strict_mode_fails(
    install, attributes, reason
):
    install(fake(**attributes))
    with pytest.warns(errors.FallbackWarning, match=f"FakeExecutionProvider.*{reason}"):
        assert open_session(MODEL, ["FakeExecutionProvider"]).get_providers() == [CPU]
    with pytest.raises(errors.EPFail, match=reason):
        open_session(MODEL, ["FakeExecutionProvider"], strict=True)


def test_an_unlisted_provider_works_only_by_name(install):
    install(fake(name="Slow", unlisted=classmethod(lambda cls: "a simulator")), fake(name="Fast"))
    assert ortcore.get_available_providers() == ["Fast", NUMPY, CPU]
    assert open_session(MODEL, ["Slow"]).get_providers() == ["Slow", CPU]


@pytest.mark.parametrize("text", ["Fast, NumPyExecutionProvider", '[["Fast", {"level": 1}]]'])
def test_the_environment_replaces_the_programs_providers(install, monkeypatch, text):
    install(fake(name="Fast"))
    monkeypatch.setenv("ORTCORE_PROVIDERS", text)
    assert layout(open_session(MODEL, [NUMPY])) == [("Fast", ["Neg", "Relu"])]


def test_a_plugin_whose_operators_fail_warns_and_breaks_nothing(install):
    install()
    discovery.catalog().loaded["fake"].ortcore_operators = hookimpl(lambda: 1 / 0)
    with pytest.warns(errors.OrtcoreWarning, match="'fake' failed to define.*ZeroDivision"):
        assert layout(open_session(MODEL)) == [("NumPy", ["Neg", "Relu"])]


def test_a_broken_entry_point_is_reported_and_breaks_nothing(tmp_path):
    (tmp_path / "broken_plugin.py").write_text("raise RuntimeError('no licence')")
    metadata = tmp_path / "broken_plugin-1.0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: broken-plugin\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text("[ortcore]\nbroken = broken_plugin\n")
    environment = {**os.environ, "PYTHONPATH": str(tmp_path), "ORTCORE_PLUGINS": "broken"}
    command = [sys.executable, "-m", "ortcore", "providers"]
    text = subprocess.run(
        command, env=environment, capture_output=True, text=True, check=True
    ).stdout
    assert f"{NUMPY}: available" in text
    assert "no licence" in text and "uninstall broken-plugin" in text


def test_discovery_imports_no_sdk():
    program = (
        "import sys, ortcore.planning.discovery as d; assert not d.catalog().failures;"
        " print(*sys.modules)"
    )
    found = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, check=True
    )
    sdks = {"openvino", "cupy", "coremltools", "wgpu", "onnxruntime", "ray"}
    assert not sdks & set(found.stdout.split())
