"""Columns that pass through keep their values, types and names."""

import datetime
import decimal
import random

import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
from onnx.helper import make_node

from ortcore import errors
from ortcore.cluster import run_job
from ortcore.testing import make_model
from tests.frontends.cluster.helpers import read_table

pytestmark = pytest.mark.usefixtures("workers")
NEGATE = make_model([make_node("Neg", ["x"], ["y"])], {"x": (np.float32, ["n"])})


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "in").mkdir()
    return tmp_path / "in"


@pytest.fixture
def job(folder, out):
    def run(inputs=folder, model=NEGATE, **options):
        run_job(model, inputs, out, batch_size=4, progress=False, **options)
        return read_table(out)

    return run


def save(path, **columns):
    count = len(next(iter(columns.values())))
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table({**columns, "x": np.ones(count, np.float32)}), path)


def integers(kind):
    limits = np.iinfo(kind.to_pandas_dtype())
    return [limits.min, limits.max, 0, 1]


FLOATS = [0.0, -0.0, 1.5, float("inf"), float("nan")]
TEXTS = ["", "007", "é\0x", "日本語", "a\r\nb"]
BYTES = [b"", b"\0", b"a\0\0", b"\xff\xfe"]
INSTANTS = [0, -1, 1_700_000_000_123_456_789]
LEAVES = {
    **{kind: integers(kind) for kind in (pa.int8(), pa.int32(), pa.int64())},
    **{kind: integers(kind) for kind in (pa.uint8(), pa.uint32(), pa.uint64())},
    **dict.fromkeys((pa.float32(), pa.float64()), FLOATS),
    pa.float16(): [*np.float16(FLOATS)],
    **dict.fromkeys((pa.string(), pa.large_string()), TEXTS),
    **dict.fromkeys((pa.binary(), pa.large_binary()), BYTES),
    pa.binary(2): [b"\0\0", b"a\0"],
    pa.bool_(): [False, True],
    pa.null(): [None],
    pa.date32(): [datetime.date(1, 1, 1), datetime.date(9999, 12, 31)],
    pa.time64("ns"): [0, 86_399_999_999_999],
    **dict.fromkeys((pa.duration("ns"), pa.duration("s"), pa.timestamp("ns")), INSTANTS),
    pa.timestamp("ns", "Asia/Kolkata"): INSTANTS,
    pa.timestamp("us", "UTC"): [datetime.datetime(9999, 12, 31)],
    pa.decimal128(38, 9): [decimal.Decimal("9" * 29 + "." + "9" * 9), decimal.Decimal("-0.1")],
    pa.dictionary(pa.int8(), pa.string()): TEXTS,
}
AT_THE_TOP = {
    pa.string_view(): TEXTS,
    pa.uuid(): [bytes(16), bytes(range(16))],
    pa.fixed_shape_tensor(pa.int8(), [1, 2]): [[1, 2], [3, 4]],
}


def random_type(rng, depth=2):
    if not depth or rng.random() < 0.4:
        return rng.choice(list(LEAVES))
    inner, other = (random_type(rng, depth - 1) for _ in range(2))
    nested = pa.list_(inner), pa.large_list(inner), pa.map_(pa.string(), inner)
    return rng.choice([*nested, pa.struct({"é": inner, "a.b": other})])


def random_value(rng, kind):
    if rng.random() < 0.2:
        return None
    if choices := (LEAVES | AT_THE_TOP).get(kind):
        return rng.choice(choices)
    if pa.types.is_struct(kind):
        return {field.name: random_value(rng, field.type) for field in kind}
    if pa.types.is_map(kind):
        return [(key, random_value(rng, kind.item_type)) for key in TEXTS[: rng.randrange(3)]]
    return [random_value(rng, kind.value_type) for _ in range(rng.randrange(3))]


def write_stream(table, path):
    with pa.ipc.new_stream(path, table.schema) as writer:
        writer.write_table(table, max_chunksize=7)


WRITERS = {
    "parquet": lambda table, path: pq.write_table(table, path, row_group_size=7),
    "feather": lambda table, path: pyarrow.feather.write_feather(table, path, chunksize=7),
    "arrow": write_stream,
}


def spelled(column):
    """Unlike the values themselves, this tells NaN and signed zeros apart, and has nanoseconds."""
    if pa.types.is_duration(column.type):
        column = column.cast(pa.int64())
    return [cell.__class__.__name__ + leaves(cell) for cell in column]


def leaves(cell):
    kind = cell.type
    if not cell.is_valid:
        return "null"
    if pa.types.is_struct(kind):
        return str([leaves(value) for value in cell.values()])
    if pa.types.is_nested(kind):
        return str([leaves(value) for value in cell.values])
    return repr(cell.value if pa.types.is_temporal(kind) else cell.as_py())


@pytest.mark.parametrize("seed", range(9))
def test_any_of_arrows_types_comes_out_as_it_went_in(job, folder, workers, seed):
    rng = random.Random(seed)
    kinds = [*rng.sample([*LEAVES, *AT_THE_TOP], 12), *(random_type(rng) for _ in range(12))]
    schema = pa.schema({f"列 {at}.é": kind for at, kind in enumerate(kinds)})
    suffix, write = list(WRITERS.items())[seed % 3]
    workers.are_remote = bool(seed % 2)
    tables = []
    for number, count in enumerate((23, 1, 30)):
        columns = [pa.array([random_value(rng, k) for _ in range(count)], k) for k in kinds]
        tables.append(pa.table(columns, schema=schema))
        x = pa.array([rng.choice([1, 1, 1, 1e300]) for _ in range(count)], pa.float64())
        write(tables[-1].append_column("x", x), folder / f"{number}.{suffix}")
    found, expected = job(), pa.concat_tables(tables)
    assert found.column_names == [*schema.names, "y", "error"]
    assert found.schema.types[:-2] == schema.types
    for name in schema.names:
        assert spelled(found[name]) == spelled(expected[name]), schema.field(name)


@pytest.mark.parametrize(("categories", "codes"), [(40, pa.int8()), (100, pa.int32())])
def test_categoricals_from_several_files_get_wider_codes_if_they_need_them(
    job, folder, categories, codes
):
    shops = [[f"{file}-{n}" for n in range(categories)] for file in range(3)]
    for file, names in enumerate(shops):
        shop = pa.array(names).cast(pa.dictionary(pa.int8(), pa.string()))
        save(folder / f"{file}.parquet", shop=shop, deep=pa.StructArray.from_arrays([shop], "s"))
    found = job()
    assert found["shop"].to_pylist() == [name for names in shops for name in names]
    assert [cell["s"] for cell in found["deep"].to_pylist()] == found["shop"].to_pylist()
    assert found["shop"].type.index_type == codes


def test_a_shard_has_only_its_own_of_very_many_categories(job, folder, out):
    names = pa.array([f"name {n}" for n in range(50_000)])
    codes = pa.array(range(0, 50_000, 500), pa.int32())
    save(folder / "in.parquet", name=pa.DictionaryArray.from_arrays(codes, names))
    assert job()["name"].to_pylist() == names.take(codes).to_pylist()
    assert max(shard.stat().st_size for shard in out.glob("part-*")) < 10_000


NOON = datetime.datetime(2024, 1, 1, 12, tzinfo=datetime.UTC)
MIXED = [
    (pa.array([decimal.Decimal("0." + "1" * 22)]), pa.array([0.5]), pa.decimal128(22, 22)),
    (pa.array([2**63 + 1], pa.uint64()), pa.array([1]), pa.uint64()),
    (pa.array([1], pa.int8()), pa.array([0.5], pa.float32()), pa.float32()),
    (pa.array([None]), pa.array([[1]]), pa.list_(pa.int64())),
    (pa.array(["a"]).dictionary_encode(), pa.array(["b"]), pa.string()),
    (pa.array([datetime.datetime(9999, 1, 1)]), pa.array([1000], "timestamp[ns]"), "timestamp[us]"),
    (pa.array([NOON]), pa.array([NOON], pa.timestamp("us", "+01:00")), pa.timestamp("us", "UTC")),
]


@pytest.mark.parametrize(("first", "second", "kind"), MIXED, ids=[str(m[2]) for m in MIXED])
def test_files_that_differ_get_a_type_that_holds_all_values(job, folder, first, second, kind):
    save(folder / "a.parquet", c=first)
    save(folder / "b.parquet", c=second)
    found = job()["c"]
    assert found.type == kind and found.to_pylist() == first.to_pylist() + second.to_pylist()


def test_numbers_that_share_no_type_become_text(job, folder):
    exact = 2**60 + 1
    save(folder / "a.parquet", c=[exact])
    save(folder / "b.parquet", c=[0.5])
    with pytest.warns(errors.OrtcoreWarning, match="becomes text"):
        assert job()["c"].to_pylist() == [str(exact), "0.5"]


@pytest.mark.parametrize(
    "instants",
    [pa.array([datetime.datetime(9999, 12, 31), None]), pa.array([1, None], pa.timestamp("ns"))],
    ids=["Spark", "Impala"],
)
def test_int96_timestamps_keep_their_dates_and_their_nanoseconds(job, folder, instants):
    table = pa.table({"t": instants, "l": pa.ListArray.from_arrays([0, 1, 2], instants)})
    options = {"use_deprecated_int96_timestamps": True, "store_schema": False}
    pq.write_table(table.append_column("x", [[1, 2]]), folder / "in.parquet", **options)
    assert job().select(["t", "l"]) == table


@pytest.mark.parametrize("pattern", ["", "/**/*.parquet", "/*/*"])
def test_partition_keys_become_columns_and_hidden_folders_do_not_count(job, folder, pattern):
    save(folder / "year=2024/shop=007/a.parquet", id=[1])
    save(folder / "year=2025/shop=a%2Fb/a.parquet", id=[2])
    save(folder / "year=2026/shop=__HIVE_DEFAULT_PARTITION__/a.parquet", id=[3])
    save(folder / "_temporary/0/a.parquet", id=[1])
    save(folder / "year=2024/.trash/a.parquet", id=[1])
    found = job(f"{folder}{pattern}").select(["id", "year", "shop"]).to_pydict()
    assert found == {"id": [1, 2, 3], "year": [2024, 2025, 2026], "shop": ["007", "a/b", None]}


def test_a_partition_key_can_feed_the_model(job, folder):
    save(folder / "size=2.5/a.parquet", id=[1])
    found = job(bind={"x": "size"}, keep="size")
    assert found.select(["size", "y"]).to_pylist() == [{"size": "2.5", "y": -2.5}]


@pytest.mark.parametrize("name", ["photo.jpg", "broken.parquet", "link.parquet"])
def test_a_file_that_cannot_be_read_stops_the_job_unless_a_glob_leaves_it_out(job, folder, name):
    save(folder / "a.parquet", id=[1])
    if name.startswith("link"):
        (folder / name).symlink_to("nowhere")
    else:
        (folder / name).write_bytes(b"\xff\xd8")
    with pytest.raises(errors.OrtcoreError, match=name):
        job()
    assert job(f"{folder}/a*.parquet").num_rows == 1


@pytest.mark.parametrize("index", ["labels", "range", "named range", "levels"])
def test_a_data_frame_comes_back_with_its_index(job, folder, index):
    pd = pytest.importorskip("pandas", reason="pandas is not installed")
    indexes = {
        "labels": pd.Index(list("abcdefghijkl")),
        "range": pd.RangeIndex(12),
        "named range": pd.RangeIndex(100, 124, 2, name="row"),
        "levels": pd.MultiIndex.from_product([["a", "b"], range(6)], names=["k", None]),
    }
    columns = {
        "count": pd.array([1, None] * 6, "Int64"),
        "size": pd.Categorical(["S", "L"] * 6, ["S", "M", "L"], ordered=True),
        "x": [1, np.nan] * 6,
    }
    frame = pd.DataFrame(columns, indexes[index])
    frame[:5].to_parquet(folder / "a.parquet")
    frame[5:].to_parquet(folder / "b.parquet")
    found = job(keep="x").to_pandas()
    pd.testing.assert_frame_equal(found[list(columns)], frame)
    np.testing.assert_array_equal(found["y"], -frame["x"])


def test_numpys_strings_and_dates_pass_through(job, folder):
    columns = {
        "bytes": np.array([b"a\0b", b"\xff"]),
        "raw": np.frombuffer(b"a\0\0\0", "V2"),
        "text": np.array(["é\0b", ""]),
        "big": np.array([2**64 - 1, 0], ">u8"),
        "minute": np.array(["2024-01-01T12:00", "NaT"], "M8[m]"),
    }
    np.savez(folder / "in.npz", x=np.ones(2), **columns)
    found = job().to_pydict()
    assert {name: found[name] for name in columns} == {n: a.tolist() for n, a in columns.items()}


def test_a_type_that_parquet_lacks_is_refused_by_name(job, folder):
    spans = pa.array([(1, 2, 3)], pa.month_day_nano_interval())
    write_stream(pa.table({"span": spans, "x": [1]}), folder / "in.arrow")
    with pytest.raises(errors.InvalidArgument, match="'span', whose type Parquet cannot hold"):
        job()


def test_null_is_nan_in_a_float_tensor_and_its_axes_keep_their_order(job, folder):
    kind = pa.fixed_shape_tensor(pa.float32(), [1, 2], permutation=[1, 0])
    storage = pa.array([[1, None], None], kind.storage_type)
    write_stream(pa.table({"x": pa.ExtensionArray.from_storage(kind, storage)}), folder / "a.arrow")
    model = make_model([make_node("Neg", ["x"], ["y"])], {"x": (np.float32, ["n", 2, 1])})
    good, bad = job(model=model).to_pylist()
    np.testing.assert_array_equal(good["y"], [[-1], [np.nan]])
    assert "missing or null" in bad["error"]
