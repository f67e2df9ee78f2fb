"""Batches, and what becomes of their outputs: whose they are, and what a failure costs."""

import numpy as np
import onnx.parser
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ortcore import errors
from ortcore.cluster import run_job
from ortcore_cluster.jobs.compute import results, stages
from ortcore_cluster.jobs.inputs import dataset
from tests.frontends.cluster.helpers import read_table, rows, write_lines
from tests.frontends.cluster.local_crew import Death
from tests.frontends.cluster.operators import options_with, passing

pytestmark = [
    pytest.mark.usefixtures("workers"),
    pytest.mark.filterwarnings("ignore:.*one at a time"),
]


def model(text):
    header = '<ir_version: 10, opset_import: ["": 21, "test": 1]>\n'
    return onnx.parser.parse_model(header + text)


DOUBLE = model("g (float[n,k] x) => (float[n,k] y) { y = Add(x, x) }")
QUANTIZED = model("""g (float[n,k] x) => (float[n,k] y) {
    q, scale, zero = DynamicQuantizeLinear(x) y = DequantizeLinear(q, scale, zero) }""")


@pytest.fixture
def job(tmp_path, out):
    def run(source, x, output=out, **options):
        path = write_lines(tmp_path / "in.jsonl", ({"x": np.asarray(row).tolist()} for row in x))
        summary = run_job(source, path, output, progress=False, **options)
        return summary, read_table(output).to_pydict()

    return run


SQUARE = np.float32([[7, 8, 0], [0, 0, 0], [9, 0, 0]])
NOT_BY_ROW = {
    "float[found] y": ("f = Reshape(x, flat) m = Greater(f, half) y = Compress(f, m)", None),
    "float[n] y": ("f = Reshape(x, flat) m = Greater(f, half) y = Compress(f, m)", None),
    "float[n,3] y": ("y = Transpose(x)", lambda row: row[:, None]),
    "float[?] y": ("y = ReduceSum<keepdims=0>(x, first)", lambda row: row),
    "int64[?] y": ("s = Shape(x) y = Concat<axis=0>(s, first)", lambda row: [1, 3, 0]),
    "float[?,?] y": ("t = Transpose(x) y = MatMul(x, t)", lambda row: [[row @ row]]),
}
CONSTANTS = "<int64[1] flat = {-1}, int64[1] first = {0}, float half = {0.5}>"


@pytest.mark.parametrize("output", NOT_BY_ROW)
def test_an_output_is_not_dealt_out_because_its_size_happens_to_fit(job, output):
    body, reference = NOT_BY_ROW[output]
    source = model(f"g (float[n,3] x) => ({output}) {CONSTANTS} {{ {body} }}")
    expected = [np.asarray((reference or (lambda r: r[r > 0.5]))(row)).tolist() for row in SQUARE]
    assert job(source, SQUARE)[1]["y"] == expected


@pytest.mark.parametrize("operator", ["Transpose", "Neg"])
def test_with_a_fixed_batch_a_run_shows_whether_an_output_follows_the_rows(job, operator):
    source = model(f"""g (float[3,3] x) => (float[3,3] y) <int64[2] s = {{3,3}}> {{
        t = {operator}(x) y = Reshape(t, s) }}""")
    if operator == "Neg":
        assert job(source, SQUARE)[1]["y"] == (-SQUARE).tolist()
    else:
        with pytest.raises(errors.InvalidArgument, match="first axis is not that of the rows"):
            job(source, SQUARE)


@pytest.mark.parametrize(("shape", "size"), [("n,3", 3), ("?,3", 1)])
def test_a_custom_operator_is_batched_only_if_the_model_names_its_batch_axis(
    job, workers, shape, size
):
    source = model(f"g (float[n,3] x) => (float[{shape}] y) {{ y = test.Pass(x) }}")
    assert job(source, SQUARE, sess_options=options_with(passing()))[1]["y"] == SQUARE.tolist()
    assert len(workers.feeds[0]["x"]) == size


def test_only_the_chosen_outputs_are_written_or_decide_the_batches(job, workers):
    source = model("g (float[n,3] x) => (float s, float[n,3] y) { s = ReduceSum(x) y = Neg(x) }")
    assert list(job(source, SQUARE, outputs="y", keep="x")[1]) == ["x", "y", "error"]
    assert len(workers.feeds) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"outputs": ["z"]}, r"no output 'z', but \['y'\]"),
        ({"keep": ["z"]}, "Cannot keep 'z'"),
        ({"bind": {"z": "x"}}, r"Cannot bind 'z'.*\['x'\]"),
        ({"bind": {"x": ["x", "z"]}}, r"lacks the columns \['z'\]"),
        ({"pool": "mean"}, "No output has 3 axes"),
        ({"pool": "max"}, "must be one of"),
        ({"text": "x"}, "go together"),
        ({"encoding": "klingon"}, "no text encoding"),
    ],
)
def test_a_wrong_choice_is_refused(job, out, options, message):
    with pytest.raises(errors.InvalidArgument, match=message):
        job(DOUBLE, SQUARE, **options)
    assert not out.exists()


def test_an_input_is_bound_to_columns_side_by_side(tmp_path, out):
    columns = {"a": [1, 2, None], "b": [[0.5, 1.5]] * 3, "c": [True, False, True], "d": [*"xyz"]}
    pq.write_table(pa.table(columns), tmp_path / "in.parquet")
    options = {"bind": {"x": ["c", "a", "b"]}, "keep": ["a"], "progress": False}
    run_job(DOUBLE, tmp_path / "in.parquet", out, **options)
    assert read_table(out).to_pydict() == {
        "a": [1, 2, None],
        "d": [*"xyz"],
        "y": [[2, 2, 1, 3], [0, 4, 1, 3], None],
        "error": [None, None, "Column 'a' is missing or null."],
    }


def test_integers_stay_exact(job):
    source = model("g (uint64[n,k] x) => (uint64[n,k] y) { y = Identity(x) }")
    _, found = job(source, np.array([[2**63 + 5, 1], [2**63 + 5, -1]], object))
    assert found["y"] == [[2**63 + 5, 1], None] and "cannot hold" in found["error"][1]


def ragged(count):
    rng = np.random.default_rng(0)
    return [rng.normal(size=rng.integers(1, 6)) for _ in range(count)]


def test_a_job_has_the_same_bits_however_it_is_run(job, workers, out, tmp_path, monkeypatch):
    monkeypatch.setattr(results, "SHARD_BYTES", 300)
    job(QUANTIZED, ragged(400), batch_size=8)
    files = {shard.name: shard.read_bytes() for shard in out.glob("part-*")}
    assert len(files) > 400 / 32
    for name in sorted(files)[1::3]:
        (out / name).unlink()
    workers.count, workers.are_remote = 1, True
    for output in (out, tmp_path / "other"):
        job(QUANTIZED, ragged(400), output, batch_size=8)
        assert {shard.name: shard.read_bytes() for shard in output.glob("part-*")} == files


def test_memory_follows_the_shard_when_results_are_large_and_out_of_order(job, out, monkeypatch):
    wide = model("""g (float[n,k] x) => (float[n,k,500] y)
        <int64[1] a = {2}, int64[3] s = {1,1,500}> { u = Unsqueeze(x, a) y = Expand(u, s) }""")
    monkeypatch.setattr(results, "SHARD_BYTES", 40_000)
    held, add = [], results.Results.add

    def watched(self, *arguments):
        add(self, *arguments)
        held.append(sum(getattr(part.data, "nbytes", 0) for part in self._parts))

    monkeypatch.setattr(results.Results, "add", watched)
    x = [np.full(1 + n % 5, n) for n in range(400)]
    monkeypatch.setattr(dataset.Dataset, "windows", lambda *_: [range(200), range(200, 400)])
    job(wide, x, batch_size=4, keep="x")
    assert max(held) < 2 * 40_000 + 4 * 5 * 2010
    assert max(shard.stat().st_size for shard in out.glob("part-*")) < 50_000
    values = read_table(out)["y"].combine_chunks().flatten().flatten().to_numpy()
    np.testing.assert_array_equal(values, np.concatenate(x).repeat(500))


def test_a_window_is_cut_short_where_its_rows_are_large(tmp_path, out, monkeypatch):
    monkeypatch.setattr(dataset, "WINDOW_BYTES", 2**20)
    table = pa.table({"x": [[1.0]] * 4500, "blob": [b""] * 4400 + [bytes(2**18)] * 100})
    pq.write_table(table, tmp_path / "in.parquet")
    run_job(DOUBLE, tmp_path / "in.parquet", out, progress=False)
    assert max(pq.read_table(shard).nbytes for shard in out.glob("part-*")) < 26 * 2**20
    assert read_table(out)["blob"] == table["blob"]


def test_a_row_past_the_limit_gets_an_error(job, monkeypatch):
    monkeypatch.setattr(stages, "MAX_ROW_BYTES", 100)
    _, found = job(DOUBLE, [[1], [1] * 100])
    assert found["y"] == [[2], None] and "limit of 100 bytes" in found["error"][1]


def failing(error, condition):
    def on_feed(feed):
        if condition(feed["x"]):
            raise error

    return on_feed


@pytest.mark.parametrize("error", [MemoryError("Unable to allocate"), Death()], ids=repr)
@pytest.mark.parametrize("source", [DOUBLE, QUANTIZED], ids=["plain", "quantized"])
def test_a_row_that_a_worker_could_not_bear_is_tried_again(job, workers, tmp_path, source, error):
    x = rows(100, 2)
    _, expected = job(source, x, tmp_path / "unbroken", batch_size=8)
    workers.on_feed = failing(error, lambda batch: x[37, 0] in batch)
    summary, found = job(source, x, batch_size=8)
    assert summary.errors == 1 and "tries it again" in found["error"][37]
    workers.on_feed = lambda _: None
    summary, found = job(source, x, batch_size=8)
    assert found == expected and 0 < summary.resumed < 100


def test_a_batch_too_large_for_memory_is_halved_unless_that_changes_its_answers(
    job, workers, tmp_path
):
    workers.on_feed = failing(MemoryError(), lambda batch: len(batch) > 2)
    assert job(DOUBLE, rows(8, 2))[1]["y"] == (2 * rows(8, 2)).tolist()
    assert job(QUANTIZED, rows(8, 2), tmp_path / "other")[0].errors == 8


@pytest.mark.parametrize("error", [MemoryError(), Death()], ids=repr)
def test_a_passing_fault_changes_nothing(job, workers, tmp_path, error):
    _, expected = job(QUANTIZED, rows(100, 2), tmp_path / "unbroken", batch_size=8)
    workers.feeds.clear()
    workers.on_feed = failing(error, lambda _: len(workers.feeds) in (3, 9))
    assert job(QUANTIZED, rows(100, 2), batch_size=8)[1] == expected


def test_workers_that_die_on_every_row_stop_the_job(job, workers):
    workers.on_feed = failing(Death(), lambda _: True)
    with pytest.raises(errors.Fail, match="whichever rows"):
        job(DOUBLE, rows(100, 2))
