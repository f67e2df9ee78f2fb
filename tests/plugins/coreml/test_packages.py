"""Preparing packages on a build machine, and finding them again on a Mac."""

import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx.helper import make_node

from ortcore.errors import OrtcoreWarning
from ortcore.testing import assert_close, make_model
from ortcore_cli import main
from ortcore_coreml import sdk
from tests.plugins.coreml.evaluator import Package
from tests.plugins.coreml.mac import NAME, pretend
from tests.plugins.coreml.support import WEIGHTS, layer, one_node, random, session

X = random(3, 4)


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(layer(), "model.onnx")


@pytest.fixture
def prepare(capsys):
    """Runs `ortcore compile` as on Linux, and gives the packages and what was printed."""

    def run(*more, status=0, **options):
        providers = json.dumps([[NAME, options]])
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(sdk, "macos_version", lambda: None)
            arguments = ["compile", "model.onnx", "--providers", providers, "--output", "out"]
            assert main([*arguments, *more]) == status
        return sorted(Path("out").glob("*")), "".join(capsys.readouterr())

    return run


def check(folder="out", weights=WEIGHTS, tolerance=1e-5, **options):
    (y,) = session("model.onnx", ModelCacheDirectory=folder, **options).run(None, {"x": X})
    assert_close(y, np.tanh(X @ weights), tolerance, tolerance)


def test_explain_shows_what_it_would_take(linux, capsys):
    assert main(["explain", "model.onnx", "--providers", NAME, "--json"]) == 0
    (part,) = json.loads(capsys.readouterr().out)["partitions"]
    assert (part["provider"], len(part["nodes"])) == (NAME, 2)
    assert "only on macOS" in part["notes"][0]


def test_the_default_ranges_are_in_the_package_and_printed(prepare):
    (path,), printed = prepare()
    assert path.suffix == ".mlpackage" and "'x' may have the shape [1 to 256, 4]" in printed
    assert Package(path).ranges() == {"x": [(1, 256), (4, 4)]}
    assert_close(Package(path).predict({"x": X})["y"], np.tanh(X @ WEIGHTS))


@pytest.mark.parametrize("shape", ["x=3x4", "rows=3"])
def test_a_shape_fixes_the_package(prepare, shape):
    (path,), _ = prepare("--shape", shape)
    assert Package(path).ranges() == {"x": [(3, 3), (4, 4)]}


def test_coremltools_reloads_the_package(prepare):
    from coremltools.converters.mil.frontend.milproto.load import load

    (path,), _ = prepare()
    model = sdk.coremltools().models.MLModel(str(path), skip_model_load=True)
    spec = model.get_spec()
    program = load(spec, spec.specificationVersion, model.weights_dir)
    assert program.find_ops(op_type="tanh")


def test_the_default_shape_is_one_that_works(prepare):
    image = {"x": (np.float32, ["n", 1, "h", "w"])}
    onnx.save(one_node("Conv", image, {"w": random(1, 1, 5, 5)}), "model.onnx")
    package = Package(prepare()[0][0])
    assert package.predict({"x": random(*package.default_shapes()["x"])})["y"].size


def test_a_partition_that_needs_sizes_asks_for_them(prepare):
    model = one_node("Pad", {"x": (np.float32, ["n"])}, {"pads": [1, 1]}, mode="wrap")
    onnx.save(model, "model.onnx")
    files, printed = prepare(status=1)
    assert not files and "--shape" in printed and "subject" in printed
    assert len(prepare("--shape", "n=3")[0]) == 1


def test_each_partition_gets_a_package_whatever_its_name(prepare, tmp_path):
    steps = zip(("Exp", "Sin", "Cos"), ("x", "../a", "b"), ("../a", "b", "y"))
    nodes = [make_node(op_type, [a], [b], "../../same") for op_type, a, b in steps]
    onnx.save(make_model(nodes, {"x": X}), "model.onnx")
    assert len(prepare(exclude_ops="Sin")[0]) == 2
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model.onnx", "out"]


def test_importing_and_converting_print_nothing():
    command = ["-m", "ortcore", "compile", "model.onnx", "--providers", NAME, "--output", "out"]
    done = subprocess.run([sys.executable, *command, "--json"], capture_output=True, check=True)
    assert done.stderr == b"" and len(json.loads(done.stdout)["files"]) == 1


@pytest.mark.filterwarnings("error::ortcore.errors.OrtcoreWarning")
@pytest.mark.parametrize("shape", [(), ("--shape", "x=3x4")])
def test_a_mac_uses_a_prepared_package(prepare, shape, conversions, monkeypatch):
    prepare(*shape)
    shutil.move("out", "on a $HOME [mac]")
    pretend(monkeypatch)
    check("on a $HOME [mac]")
    assert len(conversions) == 1


def test_a_package_for_another_precision_says_so(prepare, mac):
    prepare()
    with pytest.warns(OrtcoreWarning, match=r"another precision \(FP32, not FP16\)"):
        check(precision="FP16", tolerance=1e-2)


def test_a_package_for_other_weights_says_so(prepare, mac):
    prepare()
    onnx.save(layer(weights=-WEIGHTS), "model.onnx")
    with pytest.warns(OrtcoreWarning, match="another graph or set of weights"):
        check(weights=-WEIGHTS)


def test_a_package_from_other_code_is_not_used(prepare, mac, conversions, monkeypatch):
    prepare()
    monkeypatch.setattr("ortcore_coreml.running.store.code_digest", lambda package: "mended")
    with pytest.warns(OrtcoreWarning, match="another build of ortcore"):
        check()
    assert len(conversions) == 2


def test_the_cache_may_be_under_the_home_folder(mac, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    check("~/cache")
    assert len(list(tmp_path.glob("home/cache/*.mlpackage"))) == 1


@pytest.mark.parametrize("umask", [0o002, 0o077])
def test_the_cache_heeds_the_umask(umask, mac):
    before = os.umask(umask)
    try:
        check()
    finally:
        os.umask(before)
    modes = {(path.is_dir(), path.stat().st_mode & 0o777) for path in Path("out").rglob("*")}
    assert modes == {(True, 0o777 & ~umask), (False, 0o666 & ~umask)}


@pytest.mark.parametrize("content", [b"", (-WEIGHTS).tobytes()], ids=["truncated", "overwritten"])
def test_a_session_owns_the_weights_that_it_has_yet_to_convert(content, mac):
    model, options = layer(), {"dynamic_shapes": "specialize", "ModelCacheDirectory": "out"}
    onnx.save(model, "model.onnx", save_as_external_data=True, location="w", size_threshold=0)
    opened = session("model.onnx", **options)
    Path("w").write_bytes(content)
    assert_close(opened.run(None, {"x": X})[0], np.tanh(X @ WEIGHTS))
    Path("w").write_bytes((-WEIGHTS).tobytes())
    check(weights=-WEIGHTS, dynamic_shapes="specialize")


def test_the_cache_saves_converting_and_compiling(stand_in, conversions, monkeypatch):
    check()
    monkeypatch.delattr(stand_in, "compileModel")
    check(MLComputeUnits="CPUOnly")
    assert len(conversions) == 1


@pytest.mark.parametrize("name", ["weight.bin", "model.mlmodel", "ortcore.json"])
def test_damage_is_repaired(name, mac, conversions):
    check()
    for path in Path("out").rglob(name):
        path.write_bytes(path.read_bytes()[:-8] + b"garbage!")
    with pytest.warns(OrtcoreWarning, match="damaged"):
        check()
    check()
    assert len(conversions) == 2


def test_a_compiled_model_that_no_longer_loads_is_compiled_again(stand_in, monkeypatch):
    check()
    load = stand_in.__init__

    def fail_once(*_):
        monkeypatch.setattr(stand_in, "__init__", load)
        raise RuntimeError("compiled for another system")

    monkeypatch.setattr(stand_in, "__init__", fail_once)
    check()


def test_a_cache_that_cannot_be_written_only_warns(mac):
    with pytest.warns(OrtcoreWarning, match="cannot write to ModelCacheDirectory"):
        check("model.onnx/cache")


def test_a_prepared_package_is_used_from_a_full_disk(prepare, mac, conversions, monkeypatch):
    def fail(*_, **__):
        raise OSError("No space left on device")

    prepare()
    monkeypatch.setattr("ortcore_coreml.running.store._replacing", fail)
    with pytest.warns(OrtcoreWarning, match="No space left"):
        check()
    assert len(conversions) == 1


def test_sessions_may_fill_one_cache_at_once(mac):
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(check, ["out"] * 3))
    assert sorted(path.suffix for path in Path("out").iterdir()) == [".mlmodelc", ".mlpackage"]
