"""Installing outside the checkout, as a user does. These tests need a package index."""

import json
import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

from benchmarks import models
from ortcore_cli.tools.error import relative_error

ROOT = Path(__file__).parents[1]
PLUGIN = ROOT / "examples/precise-plugin"


class Environment:
    """A clean virtual environment, used from a folder of its own."""

    def __init__(self, folder):
        self.folder = folder
        venv.create(folder / "env")
        self.scripts = folder / "env" / ("Scripts" if os.name == "nt" else "bin")

    def install(self, *requirements):
        pip = [sys.executable, "-m", "pip", "--python", self.folder / "env"]
        self._run(*pip, "install", "--quiet", "--no-compile", *requirements)

    def run(self, script, *arguments):
        """With nothing else on the path, and so no C compiler."""
        return self._run(self.scripts / script, *arguments, PATH=str(self.scripts))

    def _run(self, *command, **variables):
        env = {**os.environ, **variables}
        done = subprocess.run(command, cwd=self.folder, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done

    def run_minilm(self, model, *arguments):
        """Checks the answer, and gives the providers that ran and the warnings."""
        feed = models.feed("minilm", 2, 8)
        np.savez(self.folder / "feed.npz", **feed)
        files = "--input", "feed.npz", "--output", "out.npz"
        done = self.run("ortcore", "run", model, *files, "--json", *arguments)
        outputs = list(dict(np.load(self.folder / "out.npz")).values())
        assert relative_error(outputs, onnxruntime.InferenceSession(model).run(None, feed)) < 1e-4
        return [part["provider"] for part in json.loads(done.stdout)["partitions"]], done.stderr


def test_a_wheel_without_extras_and_an_outside_plugin(minilm, tmp_path):
    build = [sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "--wheel-dir", tmp_path]
    subprocess.run([*build, ROOT], check=True)
    environment = Environment(tmp_path)
    environment.install(*tmp_path.glob("ortcore-*.whl"), PLUGIN, "pytest")

    assert environment.run_minilm(minilm) == (["NativeExecutionProvider"], "")

    providers, _ = environment.run_minilm(minilm, "--providers", "PreciseExecutionProvider")
    assert set(providers) == {"PreciseExecutionProvider", "NativeExecutionProvider"}
    environment.run("pytest", shutil.copy(PLUGIN / "test_precise.py", tmp_path))

    inventory = json.loads(environment.run("ortcore", "providers", "--json").stdout)
    assert not inventory["failed_plugins"]
    for provider in inventory["providers"]:
        assert provider["available"] or provider["plugin"] in provider["reason"]
    environment.run("ortcore", "explain", minilm, "--html", "page.html")
    shaders = {path.name for path in (ROOT / "plugins/webgpu").rglob("*.wgsl")}
    assert {path.name for path in (tmp_path / "env").rglob("*.wgsl")} == shaders != set()


def test_a_git_url_with_the_openvino_extra(minilm, tmp_path):
    if not (ROOT / ".git").exists() or not shutil.which("git"):
        pytest.skip("this is not a git checkout")
    environment = Environment(tmp_path)
    url = ROOT.as_uri().replace("file:///", "file://localhost/")  # Older pips want a host.
    environment.install(f"ortcore[openvino] @ git+{url}")
    openvino = "OpenVINOExecutionProvider"
    assert environment.run_minilm(minilm, "--providers", openvino) == ([openvino], "")
    assert environment.run_minilm(minilm) == (["NativeExecutionProvider"], "")
