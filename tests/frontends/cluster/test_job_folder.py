"""Resuming, refusing and bounding a job. Batches run in this process."""

import errno
import json
import os
import shutil
from pathlib import Path

import filelock
import numpy as np
import onnx
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ortcore import errors
from ortcore.cluster import run_job
from ortcore_cli import main
from ortcore_cluster.jobs.compute import results
from tests.frontends.cluster.helpers import (
    NUMPY,
    assert_answers,
    lookup_model,
    mlp,
    read_table,
    records,
    rows,
    write_lines,
)
from tests.frontends.cluster.operators import options_with, passing

pytestmark = pytest.mark.usefixtures("workers")
GIVEN = records(200, lengths=[3])


@pytest.fixture
def job(tmp_path, out):
    path = write_lines(tmp_path / "in.jsonl", GIVEN)

    def run(model=None, inputs=path, **options):
        options = {"batch_size": 4, "progress": False, **options}
        return run_job(model or lookup_model(), inputs, out, **options)

    return run


def snapshot(folder):
    return {p.name: (p.read_bytes(), p.stat().st_mtime_ns) for p in folder.glob("*[tn]")}


@pytest.mark.parametrize("suffix", ["jsonl", "parquet", "npz"])
def test_a_second_run_does_only_the_missing_rows(job, tmp_path, out, workers, suffix):
    paths = [tmp_path / f"{name}.{suffix}" for name in "ab"]
    for path, part in zip(paths, (GIVEN[:90], GIVEN[90:])):
        table = pa.Table.from_pylist(part)
        if suffix == "parquet":
            pq.write_table(table, path, row_group_size=17)
        elif suffix == "npz":
            np.savez(path, **table.to_pydict())
        else:
            write_lines(path, part)
    job(inputs=paths)
    shards, lost = sorted(out.glob("part-*")), 0
    for shard in (shards[-4], shards[-3], shards[-1]):
        lost += pq.read_metadata(shard).num_rows
        shard.unlink()
    kept = snapshot(out)
    workers.feeds.clear()
    assert job(inputs=paths).resumed == 200 - lost
    assert sum(len(feed["ids"]) for feed in workers.feeds) == lost
    assert kept.items() <= snapshot(out).items()
    assert_answers(read_table(out).to_pylist(), GIVEN)


@pytest.mark.parametrize("after", [1, 7, 30])
def test_an_interrupted_job_resumes(job, out, workers, after):
    def interrupt(_):
        if len(workers.feeds) == after:
            raise KeyboardInterrupt

    workers.on_feed = interrupt
    with pytest.raises(KeyboardInterrupt):
        job()
    job()
    assert_answers(read_table(out).to_pylist(), GIVEN)


@pytest.mark.parametrize("after", [0, 1, 2, 6])
def test_a_failed_write_leaves_only_whole_files(job, out, monkeypatch, workers, after):
    writes = iter(range(after))
    workers.are_remote = True

    def fsync(_):
        if next(writes, None) is None:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch, pytest.raises(errors.Fail, match="No space left"):
        patch.setattr(os, "fsync", fsync)
        job()
    assert len(list(out.glob("*part*"))) == max(after - 2, 0)
    job()
    assert_answers(read_table(out).to_pylist(), GIVEN)


def test_a_damaged_shard_is_run_again(job, out):
    job()
    shard = sorted(out.glob("part-*"))[2]
    shard.write_bytes(shard.read_bytes()[:100])
    with pytest.warns(errors.OrtcoreWarning, match="damaged"):
        job()
    assert_answers(read_table(out).to_pylist(), GIVEN)


def other_weights():
    model = lookup_model()
    model.graph.initializer[0].raw_data = bytes(50 * 4 * 4)
    return model


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda _: {"model": other_weights()}, "different model"),
        (lambda _: {"providers": [(NUMPY, {"exclude_ops": "Abs"})]}, "options: providers"),
        (lambda _: {"outputs": "total"}, "outputs was None and is now"),
        (lambda _: {"after": lambda columns: columns}, "options: after"),
        (lambda _: {"batch_size": 5}, "batch size was 4 and is now 5"),
        (lambda f: {"inputs": write_lines(f / "in.jsonl", GIVEN[::-1])}, "different input"),
        (lambda f: {"inputs": [f / "in.jsonl", write_lines(f / "b.jsonl", GIVEN)]}, "1 files then"),
    ],
)
def test_another_job_is_refused_and_nothing_changes(job, tmp_path, out, change, reason):
    job()
    before = snapshot(out)
    with pytest.raises(errors.InvalidArgument, match=reason):
        job(**change(tmp_path))
    assert snapshot(out) == before


def test_a_changed_custom_operator_makes_another_job(job, tmp_path):
    np.save(path := tmp_path / "in.npy", rows(5, 2))
    model = mlp([2, 2], "Pass")[0]
    job(model, path, sess_options=options_with(passing(2)))
    assert job(model, path, sess_options=options_with(passing(2))).resumed == 5
    with pytest.raises(errors.InvalidArgument, match="options: custom operators"):
        job(model, path, sess_options=options_with(passing(3)))


def test_a_half_done_folder_of_version_1_resumes_with_its_shards_untouched(job, tmp_path, out):
    given = records(60)
    for day, part in (("mon", given[:25]), ("tue", given[25:])):
        (folder := tmp_path / f"in/day={day}").mkdir(parents=True)
        (folder / "a.jsonl").write_bytes("".join(json.dumps(r) + "\n" for r in part).encode())
    (tmp_path / "in/README.txt").write_text("Version 1 passed over this.")
    shutil.copytree(Path(__file__).with_name("version_1_folder"), out)
    (out / "_partial").write_bytes(b"PAR1")
    before = snapshot(out)
    with pytest.warns(errors.OrtcoreWarning, match="partition keys"):
        assert job(inputs=tmp_path / "in", batch_size=7).resumed == 21
    assert before.items() <= snapshot(out).items()
    assert_answers(read_table(out).to_pylist(), given)


def test_the_same_job_is_known_when_its_files_move(job, tmp_path):
    job()
    moved = (tmp_path / "in.jsonl").rename(tmp_path / "moved.jsonl")
    assert job(inputs=moved, providers=["CPUExecutionProvider"]).resumed == 200


@pytest.mark.parametrize(
    ("name", "text", "reason"),
    [
        ("thesis.txt", "mine", "holds 'thesis.txt'"),
        ("_manifest.json", "{", "damaged"),
        ("_manifest.json", '{"version": 3}', "version 3"),
    ],
)
def test_a_foreign_folder_is_left_alone(job, out, name, text, reason):
    out.mkdir()
    (out / name).write_text(text)
    with pytest.raises(errors.InvalidArgument, match=reason):
        job()
    assert os.listdir(out) == [name] and (out / name).read_text() == text


def test_two_jobs_cannot_share_a_folder(job, out):
    with filelock.FileLock(out / "_lock"), pytest.raises(errors.Fail, match="Another job"):
        job()


def test_input_that_changes_during_the_job_stops_it(job, tmp_path, workers):
    later = write_lines(tmp_path / "later.jsonl", GIVEN)
    workers.on_feed = lambda _: write_lines(later, GIVEN[:5])
    with pytest.raises(errors.Fail, match=r"later\.jsonl' changed"):
        job(inputs=[tmp_path / "in.jsonl", later])


def test_shards_are_bounded_by_the_size_of_their_results(job, tmp_path, out, monkeypatch):
    monkeypatch.setattr(results, "SHARD_BYTES", 10 * 1000 * 4 + 100)
    np.save(tmp_path / "in.npy", rows(1000, 2))
    job(mlp([2, 1000])[0], tmp_path / "in.npy")
    assert max(pq.read_metadata(shard).num_rows for shard in out.glob("part-*")) == 10


def test_the_command_reports_errors_of_this_run_and_of_earlier_ones(tmp_path, out, capsys):
    onnx.save(lookup_model(), model := tmp_path / "model.onnx")
    path = write_lines(tmp_path / "in.jsonl", [*GIVEN, {"id": 200, "ids": [99], "scale": 1}])
    command = ["job", str(model), "--input", str(path), "--output", str(out)]
    assert main(command) == 3
    printed = capsys.readouterr()
    assert "1 failed" in printed.out and "201/201" in printed.err and "row/s" in printed.err
    assert main([*command, "--json"]) == 3
    summary = json.loads(capsys.readouterr().out)
    assert (summary["rows"], summary["resumed"], summary["errors"]) == (201, 201, 1)
    assert main([*command, "--batch-size", "2"]) == 1
    assert "different options" in capsys.readouterr().err
