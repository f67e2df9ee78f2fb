"""`run_job`: a data set through a model on a cluster, with every row written exactly once."""

import contextlib
import os
import sys
import time
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, TypeAlias

from tqdm import tqdm

from ortcore import SessionOptions
from ortcore.frontend import CPU, Source, digest
from ortcore_cluster.dispatch import Dispatcher
from ortcore_cluster.fleet import Fleet
from ortcore_cluster.jobs.dataset import Dataset, find_files
from ortcore_cluster.jobs.folder import OutputFolder
from ortcore_cluster.jobs.runner import NodeSummary, Runner
from ortcore_cluster.jobs.shard import Shard
from ortcore_cluster.jobs.signature import Signature
from ortcore_cluster.options import DEFAULT_BATCH_SIZE, ClusterOptions
from ortcore_cluster.spec import SessionSpec

PathLike: TypeAlias = "str | os.PathLike[str]"

# A log file should not get ten lines of progress a second.
_LOGGED_PROGRESS_SECONDS = 10


@dataclass
class JobSummary:
    output: str
    # All of the folder's rows, and those of them that have an error.
    rows: int
    errors: int
    # The rows that an earlier run had finished.
    resumed: int
    shards: int
    # From the start of the first batch to the end of the last write.
    seconds: float
    nodes: list[NodeSummary]

    @property
    def rows_per_second(self) -> float:
        return (self.rows - self.resumed) / self.seconds if self.seconds else 0

    def to_dict(self) -> dict[str, Any]:
        return {**asdict(self), "rows_per_second": self.rows_per_second}


def run_job(
    model: Source,
    inputs: "PathLike | Iterable[PathLike]",
    output: PathLike,
    *,
    providers: Sequence[Any] | None = None,
    address: str | None = None,
    batch_size: int = DEFAULT_BATCH_SIZE,
    sess_options: SessionOptions | None = None,
    cluster_options: ClusterOptions | None = None,
    progress: bool = True,
) -> JobSummary:
    """Write a row to the folder `output` for each row of `inputs`. A second call resumes.

    Args:
        inputs: Parquet, JSON Lines, .npy or .npz files, folders of them, or globs. Only this
            process reads them and writes the output.
        address: as for `InferenceSession`.
    """
    path = Path(output).expanduser()
    files = find_files([inputs] if isinstance(inputs, str | os.PathLike) else inputs, path)
    spec = SessionSpec(model, providers, sess_options)
    signature = Signature(spec.model, batch_size)
    dataset = Dataset(files, signature.inputs)
    folder = OutputFolder(path, _identity(spec, signature, dataset))
    with folder.claimed():
        resumed = sum(map(len, folder.shards))
        seconds, nodes = 0.0, list[NodeSummary]()
        if missing := folder.missing():
            options = cluster_options or ClusterOptions()
            with (
                contextlib.closing(Fleet(spec, address, options, any_chain=True)) as fleet,
                _progress_bar(dataset.rows, resumed, progress) as bar,
            ):
                began = time.perf_counter()
                runner = Runner(signature, Dispatcher(fleet), folder, bar.update)
                runner.run(dataset, missing)
                seconds, nodes = time.perf_counter() - began, list(runner.nodes.values())
        elif not folder.shards:  # With no rows, the folder should still show its columns.
            folder.write(0, Shard(signature, 0).table())
        folder.unify_schemas()
    if spec.profiler:
        spec.profiler.finish(spec.options.profile_file_prefix)
    errors = sum(folder.shards.values())
    return JobSummary(str(path), dataset.rows, errors, resumed, len(folder.shards), seconds, nodes)


def _identity(spec: SessionSpec, signature: Signature, dataset: Dataset) -> dict[str, Any]:
    """What can change a result. The batch size can: dynamic quantization looks across rows."""
    model, settings = spec.model, spec.settings
    providers = [
        [request.name, {key: str(value) for key, value in request.options.items()}]
        for request in spec.requests
    ]
    if providers[-1:] == [[CPU, {}]] and not settings.strict:  # It is implied.
        providers.pop()
    return {
        "model": {"path": model.path, "digest": digest(model.graph)},
        "options": {
            "providers": providers,
            "batch size": signature.batch_size,
            "session config": dict(settings.config),
        },
        "inputs": dataset.describe(),
        "rows": dataset.rows,
    }


def _progress_bar(total: int, done: int, is_shown: bool) -> Any:
    interval = 0.1 if sys.stderr.isatty() else _LOGGED_PROGRESS_SECONDS
    return tqdm(
        total=total,
        initial=done,
        unit="row",
        mininterval=interval,
        disable=not is_shown,
        smoothing=0.1,
    )
