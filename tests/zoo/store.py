"""Exported models and their expected outputs, kept in a folder for each case."""

import ast
import dataclasses
import functools
import hashlib
import importlib
import importlib.metadata
import json
import os
import pickle
import shutil
import tempfile
import warnings
from pathlib import Path

MODEL, SAMPLES, STAMP = "model.onnx", "samples.pickle", "stamp.json"


def default_root():
    return Path(os.environ.get("ORTCORE_MODELS", "~/.cache/ortcore"), "zoo").expanduser()


def is_current(case, folder):
    """A library that is not installed is not compared, so running again needs no PyTorch."""
    stamp = folder / STAMP
    return stamp.exists() and _stamp(case).items() <= json.loads(stamp.read_text()).items()


def missing_libraries(case):
    return [name for name in case.libraries if _version(name) is None]


def export(case, folder):
    """Export the model, run it on ONNX Runtime, and replace `folder` with the results."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    onnxruntime.set_default_logger_severity(4)
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        draft = Path(scratch, "draft")
        draft.mkdir()
        with warnings.catch_warnings(action="ignore"):
            samples = importlib.import_module(case.exporter).export(draft / MODEL, *case.arguments)
        peer = onnxruntime.InferenceSession(draft / MODEL, providers=["CPUExecutionProvider"])
        samples = [dataclasses.replace(s, peer=peer.run(None, s.feed)) for s in samples]
        del peer  # Windows cannot move a file that is mapped.
        (draft / SAMPLES).write_bytes(pickle.dumps(samples))
        (draft / STAMP).write_text(json.dumps(_stamp(case), indent=1))
        shutil.rmtree(folder, ignore_errors=True)
        draft.rename(folder)


def load_samples(folder):
    return pickle.loads((folder / SAMPLES).read_bytes())


def _stamp(case):
    recipe = repr((case.arguments, [_code(path) for path in case.sources]))
    versions = {name: version for name in case.libraries if (version := _version(name))}
    return {"recipe": hashlib.sha256(recipe.encode()).hexdigest(), **versions}


@functools.cache
def _code(path):
    """Without comments and layout, which are not worth exporting everything again."""
    return ast.unparse(ast.parse(path.read_bytes()))


@functools.cache
def _version(distribution):
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None
