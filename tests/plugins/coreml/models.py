"""Real models as saved packages, beside ONNX Runtime: `python -m tests.plugins.coreml.models`.

Each is prepared as `ortcore compile` does it, and then run by a strict session that must load
that very package.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime

from benchmarks import models
from ortcore.testing import open_session
from ortcore_cli.commands.compile import compile_model
from ortcore_cli.tools.setup import Setup
from tests.plugins.coreml.mac import NAME, pretend_in_worker

TOLERANCE = 1e-4


def errors(path, feeds, folder, **options):
    """For each feed, the largest absolute difference."""
    (package,) = compile_model(Setup.parse(path, [(NAME, options)]), folder).files
    session = open_session(path, [(NAME, {**options, "ModelCacheDirectory": folder})], strict=True)
    (part,) = session.explain().partitions
    assert f"loaded from {package}" in part.notes
    peer = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    results = ((session.run(None, feed)[0], peer.run(None, feed)[0]) for feed in feeds)
    return [float(np.abs(ours - theirs).max()) for ours, theirs in results]


def feeds_for(name):
    """Two batch sizes. Text also has two lengths, and padding."""
    one, more = models.feed(name, 1, 16), models.feed(name, 3, 9, seed=1)
    if "attention_mask" in more:
        more["attention_mask"][1, 5:] = 0
    return one, more


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["resnet50", "minilm", "vit"])
    names = parser.parse_args().names
    pretend_in_worker()
    worst = 0.0
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            one, three = errors(models.path(name), feeds_for(name), Path(folder))
        print(f"{name}: one package; differs by {one:.1e} at batch 1, {three:.1e} at batch 3")
        worst = np.max([worst, one, three])
    return int(not worst <= TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())
