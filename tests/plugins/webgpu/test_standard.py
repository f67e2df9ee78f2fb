"""The baseline's shaders are valid WGSL to a second compiler, Chromium's.

It enforces rules that wgpu's does not, such as that all threads reach a barrier together.
"""

import shutil
from importlib import resources
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx.helper import make_node

from benchmarks.gpu.chat_model import TINY, chat_model, feed_for
from ortcore.testing import node_cases, run_case
from ortcore_webgpu.device.adapters import open_gpu
from ortcore_webgpu.device.commands import Submission
from tests.plugins.webgpu.support import open_strictly, provider, run

_COMPILE = """async (shaders) => {
    const device = await (await navigator.gpu?.requestAdapter())?.requestDevice();
    if (!device) return null;
    const problems = [];
    for (const code of shaders) {
        const { messages } = await device.createShaderModule({ code }).getCompilationInfo();
        const lines = code.split("\\n");
        problems.push(...messages.map((m) => `${m.message} in ${lines[m.lineNum - 1]}`));
    }
    return problems;
}"""


def one_case_of_each_kind():
    """By its operator and its types."""
    pinned, found = set(Path(__file__).with_name("passing_cases.txt").read_text().split()), {}
    for case in node_cases("^(?!.*expanded)"):
        if case.name in pinned:
            graph = onnx.load_from_string(case.model).graph
            types = [value.type.tensor_type.elem_type for value in (*graph.input, *graph.output)]
            found[graph.node[0].op_type, *types] = case
    return found.values()


@pytest.fixture
def shaders(driver, monkeypatch):
    """Calls are planned and not run, which is where lavapipe would compile."""
    decoder, gpu = open_strictly(chat_model(TINY), "baseline"), open_gpu(0, is_baseline=True)
    monkeypatch.setattr(Submission, "dispatch", lambda *_: None)
    decoder.run(None, feed_for([1, 2], 0) | TINY.empty_cache(np.float32))
    for case in one_case_of_each_kind():
        run_case(case, [provider("baseline")], strict=True)
    ones = np.ones((8, 1, 3), np.float32)
    run([make_node("Conv", "xw", "y")], {"x": ones, "w": ones}, level="baseline")
    lookup = make_node("GatherBlockQuantized", "cis", "y", domain="com.microsoft")
    feed = {"c": np.ones((8, 64), np.uint8), "i": np.array([0]), "s": ones[:, 0, :1]}
    run([lookup], feed, level="baseline")
    return list(gpu._pipelines)


def test_chromium_finds_no_fault_in_any_file(shaders, tmp_path):
    playwright = pytest.importorskip("playwright.sync_api")
    if not (program := shutil.which("chromium")):
        pytest.skip("no Chromium is on PATH")
    files = {path.name for path in resources.files("ortcore_webgpu.shaders").iterdir()}
    used = {f"{name}.wgsl" for shader in shaders for name in shader.files}
    assert {name for name in files if name.endswith(".wgsl")} == used

    (tmp_path / "page.html").write_text("")
    flags = ["--host-resolver-rules=MAP * ~NOTFOUND", "--enable-unsafe-webgpu"]
    with playwright.sync_playwright() as browsers:
        browser = browsers.chromium.launch(
            executable_path=program, args=[*flags, "--use-webgpu-adapter=swiftshader"]
        )
        page = browser.new_page()
        page.goto((tmp_path / "page.html").as_uri())
        problems = page.evaluate(_COMPILE, [*(shader.text() for shader in shaders), "fn planted("])
    if problems is None:
        pytest.skip("this Chromium has no WebGPU")
    assert sorted(set(problems[:-1])) == [] and "planted" in problems[-1]
