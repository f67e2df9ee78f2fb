"""What jobs read, and what each row gets. Batches run in this process."""

import codecs
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from onnx import TensorProto, helper
from onnx.helper import make_node

from ortcore import errors
from ortcore.cluster import BatchPredictor, run_job
from ortcore.testing import make_model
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

pytestmark = pytest.mark.usefixtures("workers")


@pytest.fixture
def job(tmp_path):
    def run(inputs, model=None, batch_size=4):
        model = model or lookup_model()
        run_job(model, inputs, tmp_path / "out", batch_size=batch_size, progress=False)
        return read_table(tmp_path / "out").to_pylist()

    return run


TEXTS = {
    "plain": str.encode,
    "byte-order mark": lambda text: codecs.BOM_UTF8 + text.encode(),
    "marks on every line": lambda text: text.replace("{", "\ufeff{").encode(),
    "UTF-16": lambda text: text.encode("utf-16"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "blank lines": lambda text: ("\n" + text.replace("\n", "\n \t\n\n")).encode(),
    "no last newline": lambda text: text.rstrip().encode(),
    "floats for integers": lambda text: text.replace("]", ".0]").encode(),
}


@pytest.mark.parametrize("save", TEXTS.values(), ids=TEXTS)
def test_json_lines_as_people_save_them(job, tmp_path, save):
    given = records(11)
    shuffled = [dict(reversed(r.items())) if r["id"] % 2 else r for r in given]
    (tmp_path / "in.jsonl").write_bytes(save("".join(json.dumps(r) + "\n" for r in shuffled)))
    found = job(tmp_path / "in.jsonl")
    assert_answers(found, given)
    assert list(found[0]) == ["id", "vectors", "total", "error"]


@pytest.mark.parametrize(
    "kind",
    [
        pa.list_(pa.int64()),
        pa.large_list(pa.uint8()),
        pa.list_(pa.float64()),
        pa.list_(pa.int32(), 3),
        pa.fixed_shape_tensor(pa.int16(), [3]),
    ],
    ids=str,
)
def test_parquet_lists_of_any_kind(job, tmp_path, kind):
    given = records(30, lengths=[3] if "fixed" in str(kind) else [2, 3])
    table = pa.Table.from_pylist(given).select(["scale", "id"])
    table = table.append_column("ids", pa.array([record["ids"] for record in given], kind))
    pq.write_table(table, tmp_path / "in.parquet", row_group_size=7)
    assert_answers(job(tmp_path / "in.parquet"), given)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("layout", [np.asarray, np.asfortranarray, lambda a: a.astype(">i4")])
def test_npz(job, tmp_path, save, layout):
    given = records(1100, lengths=[3])
    columns = {key: layout(np.array([record[key] for record in given])) for key in given[0]}
    save(tmp_path / "in.npz", **columns, name=np.array([f"é{n}" for n in range(1100)]))
    found = job(tmp_path / "in.npz", batch_size=256)
    assert_answers(found[1020:1030], given[1020:1030])
    assert [row["name"] for row in found] == [f"é{n}" for n in range(1100)]


def test_npy_is_the_input_of_a_model_that_has_one(job, tmp_path):
    model, reference = mlp([8, 3])
    np.save(tmp_path / "in.npy", x := rows(10, 8).astype(np.float64))
    found = job(tmp_path / "in.npy", model)
    np.testing.assert_allclose([row["y"] for row in found], reference(x), atol=1e-6)


def test_a_structured_npy_has_a_column_for_each_field(job, tmp_path):
    given = records(5, lengths=[2])
    dtype = [("id", "i4"), ("ids", "i8", 2), ("scale", "f8")]
    np.save(tmp_path / "in.npy", np.array([tuple(record.values()) for record in given], dtype))
    assert_answers(job(tmp_path / "in.npy"), given)


def test_files_folders_and_globs_each_count_once(job, tmp_path):
    given = records(12)
    (tmp_path / "data/deeper").mkdir(parents=True)
    write_lines(tmp_path / "data/a[1].jsonl", given[:4])
    pq.write_table(pa.Table.from_pylist(given[4:8]), tmp_path / "data/deeper/b.PARQUET")
    write_lines(tmp_path / "more.ndjson", given[8:])
    for name in ("_SUCCESS", ".hidden.jsonl", "empty.jsonl", "void.parquet"):
        (tmp_path / "data" / name).touch()
    inputs = [tmp_path / "data/a[1].jsonl", tmp_path / "data", f"{tmp_path}/**/*.ndjson"]
    with pytest.warns(errors.OrtcoreWarning) as caught:
        assert_answers(job(inputs), given)
    assert "empty.jsonl" in str(caught[0].message) and "void.parquet" in str(caught[1].message)


def test_the_output_is_not_read_as_input(job, tmp_path):
    write_lines(tmp_path / "in.jsonl", records(5))
    assert job(tmp_path) == job(tmp_path)


def test_no_rows_give_a_folder_with_the_columns(job, tmp_path):
    assert job(write_lines(tmp_path / "in.jsonl", [])) == []
    assert read_table(tmp_path / "out").schema.types == [
        pa.list_(pa.list_(pa.float32())),
        pa.float32(),
        pa.string(),
    ]


def test_rows_are_batched_by_shape(job, tmp_path, workers):
    given = records(600)
    assert_answers(job(write_lines(tmp_path / "in.jsonl", given), batch_size=8), given)
    sizes = [len(feed["ids"]) for feed in workers.feeds]
    assert max(sizes) == 8 and sum(sizes) == 600 and len(sizes) < 110


BAD_LINES = {
    '{"id": 1, "ids": [1, 99], "scale": 1}': "'lookup'",
    '{"id": 1, "ids": [1, 2.5], "scale": 1}': "'ids' has 2.5, which int64 cannot hold",
    '{"id": 1, "ids": [1, NaN], "scale": 1}': "'ids' has nan",
    f'{{"id": 1, "ids": [1, {10**30}], "scale": 1}}': "which int64 cannot hold",
    '{"id": 1, "ids": [1, 2], "scale": 1e300}': "which float32 cannot hold",
    '{"id": 1, "ids": [1, "2"], "scale": 1}': "'ids' has '2' where the model takes int64",
    '{"id": 1, "ids": [1, null], "scale": 1}': "'ids' has a null",
    '{"id": 1, "ids": [[1], [2, 3]], "scale": 1}': "'ids' is ragged",
    '{"id": 1, "ids": [[1, 2]], "scale": 1}': "'ids' has shape [1, 2]",
    '{"id": 1, "ids": {"a": 1}, "scale": 1}': "'ids' has {'a': 1}",
    '{"id": 1, "ids": [1, 2]}': "'scale' is missing",
    '{"id": 1, "ids": [1, 2': "Line 2 of in.jsonl is not valid JSON",
    "[1, 2]": "Line 2 of in.jsonl is not a JSON object",
    '{"id": "caf\udce9"}': "Line 2 of in.jsonl is not UTF-8",
}


@pytest.mark.parametrize(("line", "reason"), BAD_LINES.items(), ids=BAD_LINES.values())
def test_a_bad_row_gets_its_reason_and_its_neighbours_their_answers(job, tmp_path, line, reason):
    given = records(6, lengths=[2])
    lines = [line if record["id"] == 1 else json.dumps(record) for record in given]
    (tmp_path / "in.jsonl").write_bytes("\n".join(lines).encode(errors="surrogateescape"))
    found = job(tmp_path / "in.jsonl")
    bad, _ = found.pop(1), given.pop(1)
    assert reason in bad["error"] and bad["vectors"] is None and bad["total"] is None
    assert bad["id"] == (None if "Line" in reason else 1)
    assert_answers(found, given)


def test_nulls_in_parquet_spoil_their_rows_alone(job, tmp_path):
    given = records(6)
    given[1]["ids"], given[2]["ids"], given[4]["scale"] = None, [1, None], None
    pq.write_table(pa.Table.from_pylist(given), tmp_path / "in.parquet")
    found = job(tmp_path / "in.parquet")
    assert [row["id"] for row in found if "null" in (row["error"] or "")] == [1, 2, 4]
    assert_answers([found[n] for n in (0, 3, 5)], [given[n] for n in (0, 3, 5)])


WRONG_FILES = {
    "a.jsonl": (lambda p: write_lines(p, [{"id": [1], "scale": 1}]), r"\['ids'\].*'id'"),
    "b.json": (lambda p: p.write_text(json.dumps(records(2), indent=1)[:-9]), "item 2 is not"),
    "c.parquet": (lambda p: p.write_text("id,ids"), "cannot be read as Parquet"),
    "d.parquet": (lambda p: pq.write_table(pa.table({"ids": [[1]]}), p), r"\['scale'\]"),
    "e.npy": (lambda p: np.save(p, np.zeros((2, 3))), "holds one array"),
    "f.npy": (lambda p: np.save(p, np.array([[1], None], object)), "pickled"),
    "g.npz": (lambda p: np.savez(p, ids=np.ones((2, 3)), scale=np.ones(3)), r"scale \[3\]"),
    "h.npz": (lambda p: p.write_text("PK"), "cannot be read as .npz"),
    "i.xlsx": (lambda p: p.write_text("id,ids"), "not of a known format"),
    "j*.jsonl": (lambda p: None, "No input file matches"),
}


@pytest.mark.parametrize("name", WRONG_FILES)
def test_a_wrong_file_is_named_before_anything_is_written(job, tmp_path, name):
    write, message = WRONG_FILES[name]
    write(tmp_path / name)
    with pytest.raises(errors.OrtcoreError, match=message) as caught:
        job(tmp_path / name)
    assert name in str(caught.value) and not (tmp_path / "out").exists()


def test_columns_that_differ_between_shards_all_survive(job, tmp_path):
    given = records(40)
    for record in given:
        record.update(number=record["id"], mixed=record["id"], big=2**60 + 1, nested={"a": 1})
    given[-1].update(number=0.5, mixed="last", big=0.5, nested={"b": "x"}, late=True, void={})
    found = job([write_lines(tmp_path / f"{n}.jsonl", given[n : n + 20]) for n in (0, 20)])
    assert_answers(found, given)
    keys = ("number", "mixed", "big", "nested", "late", "void")
    assert [found[1][k] for k in keys] == [1, "1", str(2**60 + 1), {"a": 1, "b": None}, None, None]
    assert [found[-1][k] for k in keys] == [0.5, "last", "0.5", {"a": None, "b": "x"}, True, "{}"]


def test_a_column_named_like_a_result_is_kept_under_another_name(job, tmp_path):
    given = [{**record, "total": "mine", "error": 7} for record in records(3)]
    with pytest.warns(errors.OrtcoreWarning, match="input_"):
        found = job(write_lines(tmp_path / "in.jsonl", given))
    assert_answers(found, given)
    assert (found[0]["input_total"], found[0]["input_error"]) == ("mine", 7)


@pytest.mark.parametrize("fixed", [1, 3])
def test_a_fixed_batch_size_is_filled_up(job, tmp_path, fixed):
    given = records(10)
    assert_answers(job(write_lines(tmp_path / "in.jsonl", given), lookup_model(fixed)), given)


def test_an_output_with_no_batch_axis_is_computed_for_each_row_alone(job, tmp_path):
    node = make_node("ReduceMax", ["x", "axes"], ["y"], keepdims=0)
    model = make_model([node], {"x": (np.float32, ["n", 4])}, None, {"axes": [0]})
    np.save(tmp_path / "in.npy", x := rows(8, 4))
    with pytest.warns(errors.OrtcoreWarning, match="one at a time"):
        assert [row["y"] for row in job(tmp_path / "in.npy", model)] == x.tolist()


def test_text_bfloat16_and_maps(job, tmp_path):
    nodes = [
        make_node("Identity", ["word"], ["same"]),
        make_node("Cast", ["x"], ["coarse"], to=TensorProto.BFLOAT16),
        make_node("ZipMap", ["x"], ["odds"], domain="ai.onnx.ml", classlabels_strings=["a", "b"]),
    ]
    odds = helper.make_map_type_proto(TensorProto.STRING, helper.make_tensor_type_proto(1, []))
    inputs = {"word": (object, ["n", 1]), "x": (np.float32, ["n", 2])}
    outputs = {"same": None, "coarse": None, "odds": helper.make_sequence_type_proto(odds)}
    given = [{"word": "é", "x": [0.25, 3]}, {"word": 5, "x": [0, 0]}]
    good, bad = job(write_lines(tmp_path / "in.jsonl", given), make_model(nodes, inputs, outputs))
    assert good == {
        "same": ["é"],
        "coarse": [0.25, 3],
        "odds": [("a", 0.25), ("b", 3)],
        "error": None,
    }
    assert "has 5 where the model takes text" in bad["error"]


@pytest.mark.parametrize("form", ["numpy", "pyarrow"])
def test_the_adapter_gives_what_a_job_does(form):
    given = records(9)
    given[4]["ids"] = [1, 2, 3, 4, 99]
    batch = pa.Table.from_pylist(given)
    if form == "numpy":
        batch = {name: batch[name].to_numpy() for name in batch.column_names}
    found = BatchPredictor(lookup_model(), [NUMPY])(batch).to_pylist()
    assert "'lookup'" in found.pop(4)["error"]
    assert_answers(found, given[:4] + given[5:])
