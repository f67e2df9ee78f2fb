"""The alias changes a whole process, so each test starts one."""

import importlib.metadata
import importlib.util
import json
import subprocess
import sys
from pathlib import Path

import pytest

import ortcore.api.alias
from tests.core.api.support import python, script

FOLDER = Path(ortcore.api.alias.__file__).with_name("path")
needs_the_real_one = pytest.mark.skipif(
    not importlib.util.find_spec("onnxruntime"), reason="ONNX Runtime is not installed"
)


def test_the_alias_is_a_whole_package(tmp_path):
    program = """
        import importlib.metadata, importlib.util, pickle, sys
        import numpy as np, pytest
        import ortcore

        ortcore.install_as_onnxruntime()
        ortcore.install_as_onnxruntime()
        import onnxruntime
        assert onnxruntime.capi.onnxruntime_pybind11_state.NoSuchFile is ortcore.NoSuchFile

        import onnxruntime.backend
        from onnxruntime import *
        from onnxruntime.capi import build_and_package_info
        from onnxruntime.capi._pybind_state import Fail
        from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession as Inner
        from onnxruntime.capi.onnxruntime_pybind11_state import NotImplemented as Missing
        from onnxruntime.transformers.io_binding_helper import TypeHelper

        assert InferenceSession is Inner is ortcore.InferenceSession
        assert (Fail, Missing) == (ortcore.Fail, ortcore.NotImplemented)
        assert NotImplemented is not Missing and "SessionOptions" in dir(onnxruntime)
        assert onnxruntime.backend.supports_device("CPU")
        assert TypeHelper.ort_type_to_numpy_type("tensor(int64)") is np.int64
        version = onnxruntime.__version__
        assert tuple(map(int, version.split("."))) >= (1, 23)
        assert importlib.metadata.version("onnxruntime") == build_and_package_info.__version__
        assert importlib.util.find_spec("onnxruntime").origin == onnxruntime.__file__
        assert importlib.util.find_spec("onnxruntime.absent") is None
        from onnxruntime.backend.backend import OnnxRuntimeBackend
        from onnxruntime.datasets import get_example
        assert get_example is ortcore.datasets.get_example
        assert not hasattr(onnxruntime, "quantization") and not hasattr(onnxruntime, "tools")
        files = [getattr(module, "__file__", None) or "" for module in list(sys.modules.values())]
        assert not [file for file in files if "pybind11_state.c" in file]
        print("whole")
    """
    assert python("-W", "error::UserWarning", script(tmp_path, program))[0] == "whole\n"


def test_an_unedited_program_and_its_workers_get_ortcore(tmp_path):
    script(tmp_path, "import onnxruntime\nWHERE = onnxruntime.__file__", "neighbour.py")
    program = """
        import json, multiprocessing, subprocess, sys
        import neighbour

        def where():
            return neighbour.WHERE

        if __name__ == "__main__":
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                spawned = pool.apply(where)
            command = [sys.executable, "-c", "import onnxruntime; print(onnxruntime.__file__)"]
            started = subprocess.check_output(command, text=True).strip()
            print(json.dumps([sys.argv, where(), spawned, started]))
    """
    path = script(tmp_path, program)
    printed, _ = python("-m", "ortcore.as_onnxruntime", path, "--flag", "-m")
    arguments, *files = json.loads(printed)
    assert arguments == [str(path), "--flag", "-m"]
    assert files == [str(FOLDER / "onnxruntime" / "__init__.py")] * 3


def test_a_module_runs_and_its_exit_status_is_kept(tmp_path):
    script(
        tmp_path, "import sys, onnxruntime\nsys.exit(7 if 'alias' in onnxruntime.__file__ else 1)"
    )
    command = [sys.executable, "-m", "ortcore.as_onnxruntime"]
    assert subprocess.run([*command, "-m", "program"], cwd=tmp_path).returncode == 7
    missing = subprocess.run([*command, "absent.py"], capture_output=True, text=True)
    assert (
        missing.returncode and "absent.py" in missing.stderr and "Traceback" not in missing.stderr
    )


@needs_the_real_one
def test_coming_too_late_is_said_and_names_who_keeps_the_real_one(tmp_path):
    script(tmp_path, "import onnxruntime", "early_bird.py")
    program = """
        import early_bird, ortcore
        ortcore.install_as_onnxruntime()
        import onnxruntime
        print(onnxruntime.__file__)
    """
    printed, warned = python(script(tmp_path, program))
    assert "too late" in warned and "early_bird" in warned
    assert printed.startswith(str(FOLDER))


def test_another_environment_that_inherits_the_path_keeps_its_own(tmp_path):
    script(tmp_path, "NAME = 'their own'", "onnxruntime.py")
    code = f"import sys; sys.path.append({str(tmp_path)!r}); import onnxruntime as o; print(o.NAME)"
    assert python("-S", "-c", code, PYTHONPATH=str(FOLDER))[0] == "their own\n"


def test_the_metadata_has_the_version_that_the_module_reports():
    (distribution,) = importlib.metadata.distributions(path=[str(FOLDER)])
    assert (distribution.name, distribution.version) == ("onnxruntime", ortcore.api.alias.VERSION)
