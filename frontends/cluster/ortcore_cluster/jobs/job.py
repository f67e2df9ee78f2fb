"""`run_job`: a data set through a model on a cluster, with every row written exactly once."""

import codecs
import contextlib
import functools
import os
import sys
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import pyarrow as pa
from tqdm import tqdm

from ortcore import SessionOptions
from ortcore.errors import InvalidArgument, warn
from ortcore.frontend import Source
from ortcore_cluster.connection import connected
from ortcore_cluster.fleet import Fleet, as_good_as_listed
from ortcore_cluster.jobs import manifest
from ortcore_cluster.jobs.compute.hooks import Hook, HookFunction
from ortcore_cluster.jobs.compute.plan import Plan
from ortcore_cluster.jobs.compute.recipe import Recipe
from ortcore_cluster.jobs.compute.results import Results
from ortcore_cluster.jobs.crew import Crew
from ortcore_cluster.jobs.folder import OutputFolder
from ortcore_cluster.jobs.inputs.dataset import Dataset, Mapper
from ortcore_cluster.jobs.inputs.discovery import find_files
from ortcore_cluster.jobs.inputs.source import Request, Rows, abridged, folded
from ortcore_cluster.jobs.placement import SameProviders, providers_of
from ortcore_cluster.jobs.runner import NodeSummary, Runner
from ortcore_cluster.jobs.scanning import Scanner
from ortcore_cluster.jobs.schedule import Todo, todos
from ortcore_cluster.jobs.shards import Notes, Shard
from ortcore_cluster.jobs.storage import Location, PathLike
from ortcore_cluster.jobs.tasks import Setup
from ortcore_cluster.jobs.unify import unify_schemas
from ortcore_cluster.jobs.worker import JobWorker
from ortcore_cluster.options import DEFAULT_BATCH_SIZE, ClusterOptions
from ortcore_cluster.spec import SessionSpec

# A log file should not get ten lines of progress a second.
_LOGGED_PROGRESS_SECONDS = 10
# With fewer, cores would stand idle while the last actors finish.
_WINDOWS_PER_ACTOR = 8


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
    # The folder's rows whose text had more tokens than the maximum length.
    truncated: int = 0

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
    bind: Mapping[str, str | Sequence[str]] | None = None,
    outputs: str | Sequence[str] | None = None,
    keep: str | Sequence[str] | None = None,
    text: str | None = None,
    tokenizer: "PathLike | None" = None,
    max_length: int | None = None,
    pool: str | None = None,
    normalize: bool = False,
    before: str | HookFunction | None = None,
    after: str | HookFunction | None = None,
    encoding: str | None = None,
    mix_providers: bool = False,
) -> JobSummary:
    """Write a row to the folder `output` for each row of `inputs`. A second call resumes.

    Args:
        inputs: files, folders or globs. These and `output` are paths, or URIs of `pyarrow.fs`.
        address: as for `InferenceSession`.
        bind: for some of the model's inputs, the column that feeds it, or several side by side.
        outputs: the model's outputs to write; by default, all.
        keep: input columns to write although the model reads them.
        text, tokenizer, max_length: a column to tokenize, and the `tokenizer.json` for it.
        pool, normalize: write one vector for each row, "mean" or "cls", as the column `embedding`.
        before, after: a function from a dict of a batch's columns to another, or "FILE.py:NAME".
        encoding: of text files; by default UTF-8, or what a byte-order mark says.
        mix_providers: also use nodes whose providers may give other numbers.
    """
    recipe = Recipe(
        bind={name: _names(columns) for name, columns in (bind or {}).items()},
        outputs=_names(outputs),
        keep=_names(keep),
        text=text,
        tokenizer=tokenizer,
        max_length=max_length,
        pool=pool,
        normalize=normalize,
        before=Hook.of("--before", before),
        after=Hook.of("--after", after),
    )
    encoding = encoding and _codec_name(encoding)
    spec = SessionSpec(model, providers, sess_options)
    plan = Plan(spec.model, spec.planner.context, recipe, batch_size)
    folder = OutputFolder(Location.parse(output), manifest.describe_job(spec, plan, encoding))
    with contextlib.ExitStack() as stack:
        connect = functools.cache(lambda: stack.enter_context(connected(address)))
        inputs = [inputs] if isinstance(inputs, str | os.PathLike) else inputs
        dataset = _dataset(inputs, folder, plan.request(encoding), Scanner(connect))
        stack.enter_context(folder.claimed({"inputs": dataset.describe(), "rows": dataset.rows}))
        finished = set(folder.shards)
        seconds, nodes = 0.0, list[NodeSummary]()
        if folder.missing():
            known = (folder.stored or {}).get("placement")
            choose = as_good_as_listed if mix_providers else SameProviders(known)
            windows = todos(dataset.windows(plan.batch_size), folder.missing())
            options, most = cluster_options or ClusterOptions(), len(windows) // _WINDOWS_PER_ACTOR
            fleet = Fleet(spec, address, options, JobWorker, choose, most)
            with contextlib.closing(fleet):
                seconds, nodes = _run(fleet, plan, dataset, folder, windows, progress)
        elif not folder.shards:
            folder.commit([_empty_shard(plan, dataset.schema)])
        folder.flush()
        unify_schemas(folder, dataset.schema.names, finished)
    if spec.profiler:
        spec.profiler.finish(spec.options.profile_file_prefix)
    shards = folder.shards.values()
    return JobSummary(
        str(folder.location),
        dataset.rows,
        sum(shard.errors for shard in shards),
        sum(map(len, finished)),
        len(shards),
        seconds,
        nodes,
        sum(shard.notes.truncated for shard in shards),
    )


def _names(given: str | Sequence[str] | None) -> tuple[str, ...]:
    return (given,) if isinstance(given, str) else tuple(given or ())


def _codec_name(encoding: str) -> str:
    try:
        "".encode(encoding)
        return codecs.lookup(encoding).name
    except LookupError:
        raise InvalidArgument(f"There is no text encoding {encoding!r}.") from None


def _dataset(
    inputs: Iterable[PathLike], folder: OutputFolder, request: Request, mapper: Mapper
) -> Dataset:
    """A folder of version 1 goes on with the files and the columns that it began with."""
    is_old = manifest.is_first_version(folder.stored)
    files = find_files(inputs, folder.location, manifest.first_version_reads if is_old else bool)
    if is_old and any(file.partition for file in files):
        warn("The folder was begun without its input's partition keys, so it stays without them.")
    dataset = Dataset(files, request, mapper, implied=not is_old)
    names = dataset.schema.names
    for name in sorted(request.kept) if dataset.rows and request.is_required else ():
        if folded(name) not in map(folded, names):
            raise InvalidArgument(f"Cannot keep {name!r}: the other columns are {abridged(names)}.")
    return dataset


def _run(
    fleet: Fleet,
    plan: Plan,
    dataset: Dataset,
    folder: OutputFolder,
    windows: Sequence[Todo],
    progress: bool,
) -> tuple[float, list[NodeSummary]]:
    folder.manifest["placement"] = providers_of(fleet.least_busy().replica)
    crew = Crew(fleet, Setup(plan, dataset.request, dataset.schema, folder.staging))
    with _progress_bar(dataset.rows, sum(map(len, folder.shards)), progress) as bar:
        runner = Runner(dataset, crew, folder, windows, bar.update)
        runner.run()
        folder.flush()
    return time.perf_counter() - runner.began, list(runner.nodes.values())


def _empty_shard(plan: Plan, schema: pa.Schema) -> Shard:
    """With no rows, the folder should still show its columns."""
    rows = Rows(0, {}, {field.name: pa.nulls(0, field.type) for field in schema})
    table = Results(rows, schema, plan.outputs.types, ()).table(range(0))
    return Shard.of(range(0), table, Notes())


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
