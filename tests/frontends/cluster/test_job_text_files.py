"""CSV, text and JSON files as people and spreadsheets save them."""

import codecs
import csv
import gzip
import io
import json

import numpy as np
import pyarrow as pa
import pytest
from onnx.helper import make_node

from ortcore import errors
from ortcore.cluster import run_job
from ortcore.testing import make_model
from ortcore_cluster.jobs.inputs import json_rows, scan, text
from tests.frontends.cluster.helpers import read_table

pytestmark = [
    pytest.mark.usefixtures("workers"),
    pytest.mark.filterwarnings("ignore::ortcore.errors.OrtcoreWarning"),
]
ECHO = make_model(
    [make_node("Identity", ["text"], ["said"]), make_node("Neg", ["price"], ["minus"])],
    {"text": (object, ["n"]), "price": (np.float32, ["n"])},
    ["said", "minus"],
)
SAY = make_model([make_node("Identity", ["text"], ["said"])], {"text": (object, ["n"])})
TABLE = [
    ["id", "text", "price"],
    ["00123", 'Héllo, "wörld"; ok', "1234.5"],
    ["1e5", " two\nlines", "0.25"],
    ["NA", "a\ttab", "7"],
]
EXPECTED = [
    {"id": key, "said": words, "minus": -float(price), "error": None}
    for key, words, price in TABLE[1:]
]


@pytest.fixture
def job(tmp_path, out):
    def run(name, data, model=ECHO, **options):
        (tmp_path / name).write_bytes(data if isinstance(data, bytes) else data.encode())
        run_job(model, tmp_path / name, out, progress=False, **options)
        return read_table(out).to_pylist()

    return run


def saved(table=TABLE, **dialect):
    csv.writer(file := io.StringIO(), **dialect).writerows(table)
    return file.getvalue()


def zstd(data):
    return pa.compress(data, "zstd", asbytes=True)


COMMAS = [[key, words, price.replace(".", ",")] for key, words, price in TABLE]
SAVED = {
    "plain.csv": saved(),
    "mark.csv": codecs.BOM_UTF8 + saved().encode(),
    "unix.CSV": saved(lineterminator="\n").rstrip(),
    "old Mac.csv": saved(quoting=csv.QUOTE_ALL, lineterminator="\r"),
    "semicolons.csv": saved(delimiter=";"),
    "decimal commas.csv": saved(COMMAS, delimiter=";"),
    "quoted decimal commas.csv": saved(COMMAS),
    "bars.csv": saved(delimiter="|"),
    "unicode text.tsv": saved(delimiter="\t").encode("utf-16"),
    "all quoted.csv": saved(quoting=csv.QUOTE_ALL),
    "spaced.csv": saved(quoting=csv.QUOTE_ALL).replace('","', '", "'),
    "title.csv": saved([["Prices, 2024", "", ""], ["", "", ""], *TABLE]),
    "separator line.csv": "sep=;\r\n" + saved(delimiter=";"),
    "empty rows.csv": saved([[], *TABLE[:2], [], [" "], ["", "", ""], *TABLE[2:], ["", "", ""]]),
    "empty column.csv": saved([[*row, ""] for row in TABLE]),
    "capitals.csv": saved([["id ", "TEXT", " Price"], *TABLE[1:]]),
    "packed.csv.gz": gzip.compress(saved()[:30].encode()) + gzip.compress(saved()[30:].encode()),
    "packed.tsv.zst": zstd(saved(delimiter="\t").encode()),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_table_as_spreadsheets_save_it(job, name):
    assert job(name, SAVED[name]) == EXPECTED


def test_another_encoding_is_named_by_the_message_and_read_on_request(job, tmp_path):
    assert job("in.csv", saved().encode("cp1252"), encoding="cp1252") == EXPECTED
    run_job(ECHO, tmp_path / "in.csv", tmp_path / "other", progress=False)
    bad, *good = read_table(tmp_path / "other").to_pylist()
    assert "Line 2 of in.csv is not UTF-8" in bad["error"] and "--encoding" in bad["error"]
    assert bad["id"] == "00123" and good == EXPECTED[1:]


ODD_LINES = {
    "1,two, commas,3": "Line 3 of in.csv has 4 fields",
    "1,short": "has 2 fields",
    '1,"not closed,3': "Line 3 of in.csv has a quote",
    '1,"stray" quote,3': "Line 3 of in.csv has a quote",
    "1,word,#DIV/0!": "'price' has '#DIV/0!'",
    "1,word,1_000": "'price' has '1_000'",
    '1,word,"1,234"': "may be thousands or a decimal fraction",
    '1,word,"1,234.5"': "'price' has '1,234.5'",
}


@pytest.mark.parametrize(("line", "reason"), ODD_LINES.items())
def test_an_odd_line_spoils_no_other(job, line, reason):
    found = job("in.csv", f'id,text,price\n0,a,1\n{line}\n2,b,2\n3,"c",3\n')
    assert reason in found[1]["error"] and found[1]["said"] is None
    assert [row["id"] for row in found] == ["0", "1", "2", "3"]
    assert [row["minus"] for row in found] == [-1, None, -2, -3]


def test_an_odd_first_line_does_not_make_json_lines_an_array(job):
    bad, good = job("in.jsonl", '[INFO] starting\n{"text": "a"}\n', SAY)
    assert "Line 1" in bad["error"] and good["said"] == "a"


def test_thousands_points_are_not_read_as_fractions(job):
    found = job("in.csv", "text;price\na;1.234\nb;12,5\nc;1,250\n")
    assert "may be thousands" in found[0]["error"]
    assert [row["minus"] for row in found[1:]] == [-12.5, -1.25]


def test_missing_numbers_are_nan(job):
    found = job("in.csv", "text,price\na,\nb,NA\nc,nan\n")
    assert np.isnan([row["minus"] for row in found]).all()


def test_quotes_in_tsv_may_be_plain_text(job):
    texts = ['"Yes," she said', '"open', "between", '5" disk', '"last']
    found = job("in.tsv", "id\ttext\n" + "".join(f"1\t{words}\n" for words in texts), SAY)
    assert [row["said"] for row in found] == texts


def test_quotes_in_tsv_that_could_be_read_in_two_ways_are_named(job):
    bad, good = job("in.tsv", 'id\ttext\n1\t"open\n2\tclosed"\n3\tc\n', SAY)
    assert "may be one row or 2" in bad["error"] and good["said"] == "c"


@pytest.mark.parametrize("title", ["", "Text\n\n"])
def test_a_title_or_a_single_column_is_not_mistaken(job, title):
    table = "id,text\n1,a\n" if title else 'text\none, two\n"three, four"\n'
    said = [row["said"] for row in job("in.csv", title + table, SAY)]
    assert said == (["a"] if title else ["one, two", "three, four"])


def test_a_row_that_has_a_columns_name_in_a_cell_is_no_header(job):
    with pytest.raises(errors.InvalidArgument, match=r"It has \['kind', 'body'\]"):
        job("in.csv", "kind,body\nimage,a\ntext,b\nsound,c\n", SAY)


def test_unnamed_and_repeated_columns_are_kept(job):
    (row,) = job("in.csv", ",a,a,text\n0,1,2,x\n", SAY)
    assert row == {"column_1": "0", "a": "1", "a_3": "2", "said": "x", "error": None}


def test_files_whose_names_differ_in_case_share_their_columns(tmp_path, out):
    (tmp_path / "a.csv").write_text("id,text\n1,a\n")
    (tmp_path / "b.csv").write_text("Text;ID\nb;2\n")
    run_job(SAY, f"{tmp_path}/*.csv", out, keep="text", progress=False)
    assert read_table(out).select(["id", "text"]).to_pydict() == {"id": [*"12"], "text": [*"ab"]}


LINES = [" é, a", '"b', "c\x0bd\u2028e"]
TEXTS = {
    "in.txt": "\n".join(LINES),
    "windows.txt": codecs.BOM_UTF8 + "\r\n\r\n".join([*LINES, " "]).encode(),
    "in.txt.gz": gzip.compress("\r".join(LINES).encode("utf-16")),
    "objects.json": json.dumps([{"text": line} for line in LINES]),
    "indented.json.zst": zstd(json.dumps([{"Text": n} for n in LINES], indent=2).encode("utf-16")),
    "array.jsonl": json.dumps([{"text": line} for line in LINES], indent=1),
    "strings.json": json.dumps(LINES, ensure_ascii=False),
    "last comma.json": json.dumps(LINES).replace("]", ",\n]\n"),
    "lines.json": "\n".join(json.dumps({"text": line}) for line in LINES),
    "from jq.json": "\n".join(json.dumps({"text": line}, indent=2) for line in LINES),
}


@pytest.mark.parametrize("name", TEXTS)
def test_texts_in_any_form(job, name):
    assert [row["said"] for row in job(name, TEXTS[name], SAY)] == LINES


def long_file(kind):
    rows = [{"id": str(n), "text": f"é {n}\n" * (n % 3) + "."} for n in range(3000)]
    if "csv" in kind:
        return rows, saved([["id", "text"], *(row.values() for row in rows)])
    lines = [json.dumps(row, ensure_ascii=False) for row in rows]
    return rows, "\r".join(lines) if "jsonl" in kind else f"[{', '.join(lines)}]"


@pytest.mark.parametrize("kind", ["csv", "csv.gz", "jsonl", "json", "json.gz"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_workers_start_anywhere_in_a_file(job, monkeypatch, kind, encoding):
    monkeypatch.setattr(scan, "_SPAN_ROWS", 100)
    monkeypatch.setattr(json_rows, "CHUNK_BYTES", 4000)
    rows, data = long_file(kind)
    pack = gzip.compress if kind.endswith("gz") else bytes
    found = job(f"in.{kind}", pack(data.encode(encoding)), SAY)
    assert [{"id": row["id"], "text": row["said"]} for row in found] == rows


UNREADABLE = {
    "no header.csv": ("1,a,2\n", r"lacks the columns \['text', 'price'\]"),
    "twice.csv": ("text,price,price\na,1,2\n", "more than one column that could be 'price'"),
    "wide.csv": ("text,price" + "," * 10**6, "the limit is 20,000"),
    "cut.csv.gz": (gzip.compress(saved().encode())[:-12], "cannot be read as CSV"),
    "plain.csv.gz": (saved(), "cannot be read as CSV"),
    "cut.json": ('[{"text": "a", "price": 1}', "cut short"),
    "broken.json": ('[{"text": "a", "price": 1}, {text}]', "item 2 is not valid"),
    "deep.json": ("[" * 100_000, "nested beyond the limit"),
    "binary.jsonl": (np.random.default_rng(0).bytes(5000), "is not usable as JSON"),
    "notes.txt": ("Read me.", r"lacks the columns \['price'\]"),
}


@pytest.mark.parametrize("name", UNREADABLE)
def test_an_unreadable_file_is_named_before_anything_is_written(job, out, name):
    data, reason = UNREADABLE[name]
    with pytest.raises(errors.InvalidArgument, match=f"{name}.*{reason}"):
        job(name, data)
    assert not out.exists()


@pytest.mark.parametrize("suffix", ["txt", "csv"])
def test_a_line_past_the_limit_is_a_bad_row_and_one_far_past_it_a_bad_file(
    job, monkeypatch, suffix
):
    monkeypatch.setattr(text, "MAX_LINE", 1000)
    found = job(f"in.{suffix}", f"text\na\n{'b' * 1001}\nc\n", SAY)[-3:]
    assert [row["said"] for row in found] == ["a", None, "c"]
    assert "limit of 1,000 characters" in found[1]["error"]
    with pytest.raises(errors.InvalidArgument, match="no end to line 2"):
        job(f"in.{suffix}", f"text\n{'b' * 9000}", SAY)


@pytest.mark.parametrize("depth", [30, 60, 300, 100_000])
def test_deep_nesting_is_kept_or_is_that_rows_error(job, depth):
    nested = "[" * depth + "1" + "]" * depth
    good, deep = job("in.jsonl", f'{{"text": "a"}}\n{{"text": "b", "c": {nested}}}', SAY)
    assert good["said"] == "a"
    if depth > json_rows.MAX_DEPTH:
        assert "nested beyond the limit" in deep["error"]
    else:
        assert json.dumps(deep["c"]).replace('"', "") == nested


JSON_COLUMNS = [
    ([7, 1.5, True, "n/a"], ["7", "1.5", "true", "n/a"]),
    ([1.5, True], ["1.5", "true"]),
    ([2**63 + 5, 1], [2**63 + 5, 1]),
    ([2**63 + 5, -1], [str(2**63 + 5), "-1"]),
    ([2**53 + 1, 0.5], [str(2**53 + 1), "0.5"]),
    ([[1, "a"], [], None], [["1", "a"], [], None]),
    ([{"a": 1}, {"b": [{}]}, None], [{"a": 1, "b": None}, {"a": None, "b": ["{}"]}, None]),
    ([{"é": 1}, 2], ['{"é": 1}', "2"]),
    ([{f"k{n}": n} for n in range(100)], [f'{{"k{n}": {n}}}' for n in range(100)]),
    (["\ud83d", "\0"], ["\\ud83d", "\0"]),
]


@pytest.mark.parametrize(("values", "expected"), JSON_COLUMNS, ids=lambda v: ascii(v)[:30])
def test_json_values_keep_their_meaning(job, values, expected):
    found = job("in.json", json.dumps([{"text": "", "c": value} for value in values]), SAY)
    assert json.dumps([row["c"] for row in found]) == json.dumps(expected)


def test_rare_keys_share_one_column(job):
    found = job("in.json", json.dumps([{"text": "", "id": n, f"k{n}": n} for n in range(200)]), SAY)
    assert found[7] == {"id": 7, "other_keys": '{"k7": 7}', "said": "", "error": None}
