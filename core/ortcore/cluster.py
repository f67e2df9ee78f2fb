"""Sessions and batch jobs on a Ray cluster. Needs the `cluster` extra."""

import importlib
import importlib.util
from typing import TYPE_CHECKING, Any

from ortcore.errors import Fail

if TYPE_CHECKING:
    from ortcore_cluster.jobs.job import JobSummary as JobSummary
    from ortcore_cluster.jobs.job import run_job as run_job
    from ortcore_cluster.jobs.predictor import BatchPredictor as BatchPredictor
    from ortcore_cluster.launcher import LocalCluster as LocalCluster
    from ortcore_cluster.options import ClusterOptions as ClusterOptions
    from ortcore_cluster.session import InferenceSession as InferenceSession
    from ortcore_cluster.survey import inventory as inventory

# Imported at first use: a session needs neither PyArrow nor the jobs' half of the package.
_HOMES = {
    "BatchPredictor": "jobs.predictor",
    "ClusterOptions": "options",
    "InferenceSession": "session",
    "JobSummary": "jobs.job",
    "LocalCluster": "launcher",
    "inventory": "survey",
    "run_job": "jobs.job",
}
if not TYPE_CHECKING:
    __all__ = list(_HOMES)
_EXTRA = ("ray", "pyarrow", "tqdm", "psutil", "filelock")


class MissingExtra(Fail, ImportError):
    """The `cluster` extra is not installed."""


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if missing := [package for package in _EXTRA if not importlib.util.find_spec(package)]:
        raise MissingExtra(
            f"ortcore.cluster needs {', '.join(missing)}. Install the `cluster` extra: "
            'pip install ".[cluster]" in a checkout of ortcore.'
        )
    return getattr(importlib.import_module(f"ortcore_cluster.{_HOMES[name]}"), name)
