"""Where model files come from: the model hub, an installed wheel, or optimum's exporter."""

import importlib.metadata
import shutil

from benchmarks.models import hub_file


def from_hub(repository, name, target):
    shutil.copyfile(hub_file(repository, name), target)


def from_wheel(package, name, target):
    shutil.copyfile(importlib.metadata.distribution(package).locate_file(name), target)


def from_optimum(repository, task, folder):
    from optimum.exporters.onnx import main_export

    main_export(repository, folder, task=task, opset=18, do_validation=False)
