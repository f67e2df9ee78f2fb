"""Tokenizing, pooling, and the user's own functions."""

import json
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx.helper import make_node

from benchmarks import models
from ortcore import errors
from ortcore.cluster import run_job
from ortcore.testing import make_model
from ortcore_cli import main
from ortcore_cluster.jobs.compute import window
from ortcore_cluster.user_code import fingerprint
from tests.frontends.cluster.helpers import TABLE, read_table, write_lines

tokenizers = pytest.importorskip("tokenizers", reason="the `text` extra is not installed")
pytestmark = pytest.mark.usefixtures("workers")
NEGATE = make_model([make_node("Neg", ["x"], ["y"])], {"x": (np.float32, ["n"])})


@pytest.fixture
def job(tmp_path, out):
    def run(given, model=NEGATE, **options):
        path = write_lines(tmp_path / "in.jsonl", given)
        summary = run_job(model, path, out, progress=False, **{"batch_size": 4, **options})
        return summary, read_table(out).to_pylist()

    return run


@pytest.fixture
def tokenizer(tmp_path):
    """The words "2" to "49" are those ids, and each text starts with the id 1."""
    words = {"[PAD]": 0, "[CLS]": 1} | {str(n): n for n in range(2, 50)}
    made = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "[PAD]"))
    made.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    made.post_processor = tokenizers.processors.TemplateProcessing(
        "[CLS] $A", special_tokens=[("[CLS]", 1)]
    )
    made.enable_padding(length=64)
    made.save(str(tmp_path / "tokenizer.json"))
    return {"text": "words", "tokenizer": tmp_path / "tokenizer.json"}


def embedder(length="length", names=("input_ids", "attention_mask")):
    inputs = dict.fromkeys(names, (np.int32, ["n", length]))
    return make_model(
        [make_node("Gather", ["table", names[0]], ["y"])], inputs, None, {"table": TABLE}
    )


def sentences(count):
    rng = np.random.default_rng(0)
    ids = [rng.integers(2, 50, rng.integers(0, 30)).tolist() for _ in range(count)]
    return [[1, *each] for each in ids], [{"words": " ".join(map(str, each))} for each in ids]


@pytest.mark.parametrize("length", ["length", 20])
@pytest.mark.parametrize("names", [("input_ids", "attention_mask"), ("ids",)])
@pytest.mark.parametrize("pool", ["mean", "cls"])
def test_texts_become_vectors(job, tokenizer, pool, names, length):
    ids, given = sentences(60)
    options = {"pool": pool, "normalize": True, "max_length": 20, "bind": {names[0]: "input_ids"}}
    summary, found = job(given, embedder(length, names), **tokenizer, **options)
    assert list(found[0]) == ["words", "embedding", "error"]
    assert summary.truncated == sum(len(each) > 20 for each in ids) > 0
    for row, each, record in zip(found, ids, given, strict=True):
        vector = TABLE[each[: 20 if pool == "mean" else 1]].mean(axis=0, dtype=np.float64)
        np.testing.assert_allclose(row["embedding"], vector / np.linalg.norm(vector), atol=1e-6)
        assert row["words"] == record["words"]
    assert (
        job(given, embedder(length, names), **tokenizer, **options)[0].truncated
        == summary.truncated
    )


def test_batches_have_similar_lengths(job, tokenizer, workers):
    job(sentences(4000)[1], embedder(), **tokenizer, pool="mean", batch_size=16)
    masks = [feed["attention_mask"] for feed in workers.feeds]
    assert sum(map(np.size, masks)) < 1.15 * sum(map(np.sum, masks)) and len(masks) < 400


def test_without_pooling_a_row_has_its_own_tokens_alone(job, tokenizer):
    ids, given = sentences(20)
    long = {"words": "2" + " " * 100_000 + "3 4 " * 100_000}
    odd = [long, {"words": None}, {"words": 5}, {"words": "\ud83d"}]
    _, found = job([*given, *odd], embedder(), **tokenizer, max_length=40)
    assert [row["y"] for row in found[:20]] == [TABLE[each].tolist() for each in ids]
    assert found[20]["y"] == TABLE[[1, 2, *[3, 4] * 19]].tolist()
    assert "missing" in found[21]["error"] and all("not text" in r["error"] for r in found[22:])


def test_one_command_embeds_sentences_with_minilm(minilm, hub_file, tmp_path, out, capsys):
    file = hub_file(models.MINILM_REPOSITORY, "tokenizer.json")
    texts = ["Penguins cannot fly.", "Ça va?", "The bakery opens at seven " * 5, "Dogs bark a lot."]
    (tmp_path / "in.txt").write_text("\n".join(texts), "utf-8")
    command = ["job", minilm, "--input", tmp_path / "in.txt", "--output", out, "--text", "text"]
    command += ["--tokenizer", file, "--max-length", 16, "--pool", "mean", "--json"]
    assert main([str(word) for word in command]) == 0
    assert json.loads(capsys.readouterr().out)["truncated"] == 1
    tokenizer, peer = (
        tokenizers.Tokenizer.from_file(str(file)),
        onnxruntime.InferenceSession(minilm),
    )
    tokenizer.no_padding()
    tokenizer.enable_truncation(16)
    for text, row in zip(texts, read_table(out).to_pylist(), strict=True):
        ids = np.array([tokenizer.encode(text).ids])
        feed = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
        np.testing.assert_allclose(row["embedding"], peer.run(None, feed)[0][0].mean(0), atol=1e-4)


GIVEN = [{"id": n, "label": f"#{n}"} for n in range(20)]


def parse(columns):
    if "#7" in columns["label"]:
        raise ValueError("no seven")
    return {
        **columns,
        "x": [int(label[1:]) for label in columns["label"]],
        "odd": columns["id"] % 2,
    }


def name(columns):
    if -3 in columns["y"]:
        sys.exit("no three")
    return {**columns, "label": [f"{y:.0f}{odd}" for y, odd in zip(columns["y"], columns["odd"])]}


def test_functions_run_before_and_after_the_model_and_lose_no_column(job):
    with pytest.warns(errors.OrtcoreWarning, match="'input_label'"):
        _, found = job(GIVEN, before=parse, after=name)
    assert "--before function 'parse' raised ValueError: no seven" in found[7]["error"]
    assert "--after function 'name' raised SystemExit: no three" in found[3]["error"]
    assert [row["input_label"] for row in found] == [record["label"] for record in GIVEN]
    assert found[5] == {
        "id": 5,
        "input_label": "#5",
        "odd": 1,
        "y": -5,
        "label": "-51",
        "error": None,
    }


@pytest.mark.filterwarnings("ignore::ortcore.errors.OrtcoreWarning")
def test_shards_in_which_a_function_failed_or_changed_nothing_get_the_same_columns(job):
    def clip(columns):
        if (columns["id"] < 8).any():
            raise ValueError
        columns["id"][columns["id"] > 17] = 17
        return {"id": columns["id"], "half": [None if n < 16 else n / 2 for n in columns["id"]]}

    _, found = job([{"id": n, "x": 0} for n in range(20)], after=clip)
    assert [row["input_id"] for row in found] == list(range(20))
    assert [row["id"] for row in found] == [*[None] * 8, *range(8, 18), 17, 17]
    assert [row["half"] for row in found] == [None] * 16 + [8, 8.5, 8.5, 8.5]


def test_outputs_may_choose_among_a_functions_results(job):
    _, found = job([{"x": 1}], after=lambda columns: {**columns, "z": [7]}, outputs="z")
    assert found == [{"z": 7, "error": None}]


def test_what_a_function_makes_does_not_pile_up(job, workers, monkeypatch, capsys):
    def load(columns):
        print("load")
        return {"x": columns["id"]}

    monkeypatch.setattr(window, "SHARD_BYTES", 20)
    workers.on_feed = lambda _: print("run")
    job([{"id": n} for n in range(256)], before=load)
    assert capsys.readouterr().out.split() == ["load", "load", "run", "run"] * 32


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda columns: None, "returned NoneType, not a dict"),
        (lambda columns: {"x": columns["id"][1:]}, "3 entries in the column 'x' for 4 rows"),
        (lambda columns: {"x": "text"}, "no list of entries"),
        (lambda columns: {"z": columns["id"]}, r"returned \['z'\], and the job needs \['x'\]"),
        ("hooks.py", "must be FILE.py:NAME"),
        ("absent.py:f", "There is no file"),
    ],
)
def test_a_function_that_does_not_fit_stops_the_job(job, function, message):
    with pytest.raises(errors.OrtcoreError, match=message):
        job(GIVEN, before=function)


def test_a_file_goes_with_the_modules_beside_it_and_a_change_makes_another_job(
    job, tmp_path, monkeypatch
):
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    (tmp_path / "code.py").write_text(
        "import threading, beside\nLOCK = threading.Lock()\n"
        "def scale(columns):\n    with LOCK:\n        return {'x': columns['id'] * beside.FACTOR}"
    )
    (tmp_path / "beside.py").write_text("FACTOR = 2")
    hook = f"{tmp_path / 'code.py'}:scale"
    assert [row["y"] for row in job(GIVEN, before=hook)[1]] == [-2 * n for n in range(20)]
    assert job(GIVEN, before=hook)[0].resumed == 20
    (tmp_path / "beside.py").write_text("FACTOR = 3")
    with pytest.raises(errors.InvalidArgument, match="different options: before"):
        job(GIVEN, before=hook)
    del sys.modules["beside"]


PROGRAM = """
import functools, re, threading, numpy as np
WORDS, LOCK, WEIGHTS, PATTERN = {"a", "b", "c"}, threading.Lock(), np.arange(3), re.compile("a")
class Scale:
    factor = 2
    def __call__(self, x): return x * self.factor
@functools.cache
def helper(n): return helper(n - 1) if n else 4
def function(x, scale=Scale(), shift=functools.partial(np.add, 5)):
    with LOCK:
        return [scale(x) + WEIGHTS + helper(1) for w in WORDS if w in {"a", "d"} or PATTERN]
"""


def digest_of(program):
    exec(program, namespace := {"__name__": "__main__"})
    return fingerprint(namespace["function"])


def test_a_fingerprint_follows_all_that_a_function_uses_and_nothing_else():
    changes = ["factor = 2", "else 4", "arange(3", "add, 5", '"c', '"d', 'compile("a']
    digests = {digest_of(PROGRAM.replace(old, old + "0")) for old in changes}
    assert len({*digests, digest_of(PROGRAM)}) == len(changes) + 1
    command = (
        f"\n\n{PROGRAM}\nfrom ortcore_cluster.user_code import *\nprint(fingerprint(function))"
    )
    printed = subprocess.run([sys.executable, "-c", command], capture_output=True, text=True)
    assert printed.stdout.strip() == digest_of(PROGRAM)


def test_the_example_classifies_a_folder_of_images(tmp_path, out):
    image = pytest.importorskip("PIL.Image", reason="the `images` extra is not installed")
    (tmp_path / "photos/more").mkdir(parents=True)
    for file, colour in {"a.png": "lime", "b.JPG": "red", "more/c.png": "blue"}.items():
        image.new("RGB", (300, 500), colour).save(tmp_path / "photos" / file)
    (tmp_path / "photos/d.jpg").write_text("not an image")
    node = make_node("ReduceMean", ["pixels", "axes"], ["logits"], keepdims=0)
    model = make_model([node], {"pixels": (np.float32, ["n", 3, 224, 224])}, None, {"axes": [2, 3]})
    onnx.save(model, tmp_path / "model.onnx")
    example = runpy.run_path(Path(__file__).parents[3] / "examples/classify_images.py")
    example["main"](tmp_path / "model.onnx", tmp_path / "photos", out)
    found = {Path(row["path"]).name: row["class"] for row in read_table(out).to_pylist()}
    assert found == {"a.png": 1, "b.JPG": 0, "c.png": 2, "d.jpg": None}
