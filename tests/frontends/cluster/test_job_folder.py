"""Resuming, refusing and bounding a job. Batches run in this process."""

import errno
import json
import os

import filelock
import numpy as np
import onnx
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ortcore import errors
from ortcore.cluster import run_job
from ortcore_cli import main
from ortcore_cluster.jobs import runner
from tests.frontends.cluster.helpers import (
    NUMPY,
    LocalDispatcher,
    assert_answers,
    lookup_model,
    mlp,
    read_table,
    records,
    rows,
    write_lines,
)

pytestmark = pytest.mark.usefixtures("without_ray")
GIVEN = records(200, lengths=[3])


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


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
def test_a_second_run_does_only_the_missing_rows(job, tmp_path, out, without_ray, suffix):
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
    without_ray.clear()
    assert job(inputs=paths).resumed == 200 - lost
    assert sum(len(feed["ids"]) for feed in without_ray) == lost
    assert kept.items() <= snapshot(out).items()
    assert_answers(read_table(out).to_pylist(), GIVEN)


@pytest.mark.parametrize("after", [1, 7, 30])
def test_an_interrupted_job_resumes(job, out, monkeypatch, without_ray, after):
    advance = LocalDispatcher.advance

    def interrupted(self, tickets):
        if len(without_ray) == after:
            without_ray.append(None)
            raise KeyboardInterrupt
        advance(self, tickets)

    monkeypatch.setattr(LocalDispatcher, "advance", interrupted)
    with pytest.raises(KeyboardInterrupt):
        job()
    job()
    assert_answers(read_table(out).to_pylist(), GIVEN)


@pytest.mark.parametrize("after", [0, 1, 5])
def test_a_failed_write_leaves_only_whole_files(job, out, monkeypatch, after):
    writes = iter(range(after))

    def fsync(_):
        if next(writes, None) is None:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch, pytest.raises(errors.Fail, match="No space left"):
        patch.setattr(os, "fsync", fsync)
        job()
    assert len(list(out.glob("*part*"))) == max(after - 1, 0)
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


def test_the_same_job_is_known_when_its_files_move(job, tmp_path):
    job()
    moved = (tmp_path / "in.jsonl").rename(tmp_path / "moved.jsonl")
    assert job(inputs=moved, providers=["CPUExecutionProvider"]).resumed == 200


@pytest.mark.parametrize(
    ("name", "text", "reason"),
    [
        ("thesis.txt", "mine", "holds 'thesis.txt'"),
        ("_manifest.json", "{", "damaged"),
        ("_manifest.json", '{"version": 2}', "version 2"),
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


def test_input_that_changes_during_the_job_stops_it(job, tmp_path, monkeypatch):
    later, advance = write_lines(tmp_path / "later.jsonl", GIVEN), LocalDispatcher.advance

    def meddling(self, tickets):
        write_lines(later, GIVEN[:5])
        advance(self, tickets)

    monkeypatch.setattr(LocalDispatcher, "advance", meddling)
    with pytest.raises(errors.Fail, match=r"later\.jsonl' changed"):
        job(inputs=[tmp_path / "in.jsonl", later])


def test_shards_are_bounded_by_the_size_of_their_results(job, tmp_path, out, monkeypatch):
    monkeypatch.setattr(runner, "SHARD_BYTES", 64 * 1000 * 4)
    np.save(tmp_path / "in.npy", rows(1000, 2))
    job(mlp([2, 1000])[0], tmp_path / "in.npy")
    assert max(pq.read_metadata(shard).num_rows for shard in out.glob("part-*")) == 64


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
