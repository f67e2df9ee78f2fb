"""Jobs from a bucket to a bucket. Batches run in this process."""

import gzip
import io
import json

import numpy as np
import pyarrow as pa
import pyarrow.dataset
import pyarrow.feather
import pyarrow.parquet as pq
import pytest

from ortcore import errors
from ortcore.cluster import run_job
from ortcore_cluster.jobs import claim
from ortcore_cluster.jobs.tasks import TaskRunner
from tests.frontends.cluster.helpers import assert_answers, lookup_model, records
from tests.frontends.cluster.store import SECRET

pytestmark = pytest.mark.usefixtures("workers")
GIVEN = records(100, lengths=[3])


def saved(write):
    write(file := io.BytesIO())
    return file.getvalue()


@pytest.fixture(scope="module")
def source(store):
    tables = [pa.Table.from_pylist(GIVEN[at : at + 25]) for at in range(0, 100, 25)]
    lines = "".join(json.dumps(record) + "\n" for record in GIVEN[:25])
    files = {
        "k=1/é 1.jsonl.gz": gzip.compress(lines.encode()),
        "k=1/é 2.parquet": saved(lambda file: pq.write_table(tables[1], file)),
        "k=2/a.npz": saved(lambda file: np.savez(file, **tables[2].to_pydict())),
        "k=2/b.arrow": saved(lambda file: pyarrow.feather.write_feather(tables[3], file)),
        "_SUCCESS": b"",
    }
    for name, data in files.items():
        store.write(f"data/my input/{name}", data)
    return "data/my input"


@pytest.fixture
def output(tmp_path):
    return f"data/{tmp_path.name}"


@pytest.fixture
def job(store, source, output):
    def run(pattern=""):
        inputs = store.uri(source + pattern)
        return run_job(lookup_model(), inputs, store.uri(output), batch_size=8, progress=False)

    return run


def found(store, output):
    return pyarrow.dataset.dataset(output, filesystem=store.files).to_table().to_pylist()


@pytest.mark.parametrize("is_relayed", [False, True])
def test_a_job_resumes_and_keeps_its_keys_to_itself(job, store, output, workers, is_relayed):
    workers.are_remote = is_relayed
    summary = job()
    assert {node.relayed for node in summary.nodes} == {is_relayed}
    assert_answers(found(store, output), GIVEN)
    assert [row["k"] for row in found(store, output)] == [1] * 50 + [2] * 50
    files = store.contents(output)
    assert all(name.startswith("part-") for name in files.keys() - {"_manifest.json"})
    assert SECRET not in f"{summary}{files['_manifest.json']}"
    store.files.delete_file(f"{output}/{max(files)}")
    assert 0 < job("/k=*/*").resumed < 100
    assert store.contents(output) == files


def test_a_worker_that_finishes_late_changes_nothing(job, store, output, monkeypatch):
    calls, step = [], TaskRunner.step

    def recorded(self, *arguments):
        calls.append((self, *arguments))
        return step(self, *arguments)

    monkeypatch.setattr(TaskRunner, "step", recorded)
    job()
    files = store.contents(output)
    assert step(*calls[0]).shards[0].staged
    assert_answers(found(store, output), GIVEN)
    assert job().resumed == 100 and store.contents(output) == files


def test_a_second_job_is_refused_or_stops_the_first(job, store, output, workers, monkeypatch):
    def intrude(_):
        if len(workers.feeds) == 6:
            with pytest.raises(errors.Fail, match="Another job is writing"):
                job()
            # On another machine it cannot tell whether the first is alive.
            monkeypatch.setattr(claim.socket, "gethostname", lambda: "elsewhere")
            job()

    workers.on_feed = intrude
    with pytest.raises(errors.Fail, match="Another job has taken over"):
        job()
    assert_answers(found(store, output), GIVEN)


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        (lambda uri: uri.replace("my input", "other"), "No input file matches 's3://data/other'"),
        (lambda uri: uri.replace(SECRET, f"{SECRET}!"), "Cannot list the input"),
        (lambda uri: f"{uri}&colour=red", "cannot be opened.*colour"),
    ],
)
def test_a_wrong_uri_is_named_without_its_keys(store, source, out, wrong, message):
    with pytest.raises(errors.OrtcoreError, match=message) as caught:
        run_job(lookup_model(), wrong(store.uri(source)), out)
    assert SECRET not in str(caught.value)
