"""Models as tools write and store them, and the files that people take for models."""

import gzip
import io
import os
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from numpy.testing import assert_array_equal

from ortcore import InferenceSession, InvalidGraph, InvalidProtobuf, NoSuchFile
from tests.core.api.support import NUMPY, W, X, matmul, parse, python
from tests.faults.mutations import CONTROL_FLOW

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 4096\n"


def _zipped():
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("model.onnx", matmul().SerializeToString())
    return buffer.getvalue()


IMPOSTORS = {
    "empty": b"",
    "Git LFS": LFS_POINTER,
    "HTML": b"\n<!DOCTYPE html><html><body>Sign in</body></html>",
    "zip": _zipped(),
    "gzip": gzip.compress(matmul().SerializeToString()),
    r"\.ort format": b"\x14\0\0\0ORTM" + bytes(64),
    "safetensors": b'\x10\0\0\0\0\0\0\0{"w":{"shape":[]}}',
    "truncated": matmul().SerializeToString()[:60],
}


@pytest.mark.parametrize("cause", IMPOSTORS)
def test_what_is_not_a_model_is_named(tmp_path, cause):
    path = tmp_path / "file.onnx"
    path.write_bytes(IMPOSTORS[cause])
    for source in (path, IMPOSTORS[cause]):
        with pytest.raises(InvalidProtobuf, match=f"ONNX model: .*{cause}"):
            InferenceSession(source)


def test_no_truncation_loads():
    data = matmul().SerializeToString()
    for length in range(len(data)):
        with pytest.raises((InvalidProtobuf, InvalidGraph)):
            InferenceSession(data[:length], providers=[NUMPY])


def test_a_folder_or_a_missing_file_is_named(tmp_path):
    with pytest.raises(NoSuchFile, match="folder"):
        InferenceSession(tmp_path)
    for name in ("absent.onnx", "absent\0.onnx"):
        with pytest.raises(NoSuchFile, match="absent"):
            InferenceSession(tmp_path / name)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("a = Neg(y) y = Add(x, a)", "cycle"),
        ("y = Add(y, x)", "cycle"),
        ("y = Add(x, ghost)", "ghost"),
        ("a = Neg(x)", "'y' is undefined"),
        ("y = Neg(x) y = Abs(x)", "'y'.*twice"),
        ("y = Add(x)", "Add.*lacks input"),
        ("y = com.microsoft.Attention <num_heads = 1> (x)", "Attention.*lacks input"),
        ("y = com.microsoft.FusedConv(x)", "FusedConv.*lacks input"),
    ],
)
def test_a_broken_graph_never_reaches_a_provider(open_on, body, message):
    model = parse(f"g (float[1, 2, 2] x) => (float[1, 2, 2] y) {{ {body} }}")
    model.opset_import.add(domain="com.microsoft", version=1)
    with pytest.raises(InvalidGraph, match=message):
        open_on(model)


@pytest.mark.parametrize("shape", [[4, 3], [4, 1], [2**40, 2**40], [-4, -2]])
@pytest.mark.parametrize("raw", [True, False])
def test_data_must_match_its_shape(shape, raw):
    model = matmul()
    tensor = model.graph.initializer[0]
    tensor.CopyFrom(onnx.helper.make_tensor("w", 1, W.shape, W.tobytes() if raw else W, raw))
    tensor.dims[:] = shape
    with pytest.raises(InvalidGraph, match="'w'"):
        InferenceSession(model.SerializeToString())


def split(folder, location="w.bin"):
    """Saves a model whose weight is in w.bin, and which says that it is at `location`."""
    folder.mkdir(parents=True, exist_ok=True)
    model = matmul()
    tensor = model.graph.initializer[0]
    (folder / "w.bin").write_bytes(tensor.raw_data)
    onnx.external_data_helper.set_external_data(tensor, location)
    tensor.ClearField("raw_data")
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return folder / "model.onnx"


def link(path, target):
    try:
        path.symlink_to(target)
    except OSError as error:
        pytest.skip(f"symbolic links cannot be made here: {error}")


@pytest.mark.parametrize(
    ("contents", "kind", "message"),
    [
        (None, NoSuchFile, "missing"),
        (b"1234", InvalidGraph, "short"),
        (LFS_POINTER, InvalidGraph, "LFS"),
    ],
)
def test_bad_external_data_is_named(tmp_path, contents, kind, message):
    path, data = split(tmp_path), tmp_path / "w.bin"
    data.unlink() if contents is None else data.write_bytes(contents)
    with pytest.raises(kind, match=rf"w\.bin.*{message}"):
        InferenceSession(path)


@pytest.mark.parametrize("way", ["parent", "absolute", "file link", "folder link", "prefix"])
@pytest.mark.parametrize("bare_name", [False, True])
def test_external_data_stays_in_the_models_folder(tmp_path, monkeypatch, way, bare_name):
    private = split(tmp_path / "model-private").with_name("w.bin")
    location = {
        "parent": "inner/../../model-private/w.bin",
        "absolute": str(private),
        "file link": "link",
        "folder link": "link/w.bin",
        "prefix": "../model-private/w.bin",
    }[way]
    path = split(tmp_path / "model", location)
    if "link" in way:
        link(path.with_name("link"), private if way == "file link" else private.parent)
    monkeypatch.chdir(path.parent)
    with pytest.raises(InvalidGraph, match=r"outside the model's folder|not a relative path"):
        InferenceSession(path.name if bare_name else path)


def test_a_model_given_as_bytes_reads_no_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InvalidGraph, match="not loaded from a path"):
        InferenceSession(split(tmp_path).read_bytes())


def test_a_tensor_within_a_function_is_confined_too(tmp_path):
    split(tmp_path)
    inner = onnx.load(split(tmp_path / "model", "../w.bin"), load_external_data=False)
    constant = onnx.helper.make_node("Constant", [], ["w"], value=inner.graph.initializer[0])
    model = parse("g () => (float[4, 2] y) { y = local.weights() }")
    model.opset_import.add(domain="local", version=1)
    model.functions.append(
        onnx.helper.make_function("local", "weights", [], ["w"], [constant], model.opset_import)
    )
    (tmp_path / "model/model.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(InvalidGraph, match="outside"):
        InferenceSession(tmp_path / "model/model.onnx")


@pytest.mark.parametrize("subfolder", ["", "onnx"])
def test_a_hubs_cache_loads(open_on, tmp_path, subfolder):
    path = split(tmp_path / "snapshots/main" / subfolder)
    (tmp_path / "blobs").mkdir()
    for number, file in enumerate(list(path.parent.iterdir())):
        blob = file.rename(tmp_path / f"blobs/{number}")
        link(file, os.path.relpath(blob, file.parent))
    assert_array_equal(open_on(path).run(None, {"x": X})[0], X @ W)


def test_odd_paths_and_hard_links_load(open_on, tmp_path, monkeypatch):
    path = split(tmp_path / "модель #1 %s")
    os.link(path.with_name("w.bin"), tmp_path / "second name")
    monkeypatch.chdir(tmp_path)
    session = open_on(Path(path.parent.name, path.name))
    monkeypatch.chdir(path.parent)
    assert_array_equal(session.run(None, {"x": X})[0], X @ W)


def _newer_ir(model):
    model.ir_version = onnx.IR_VERSION + 1


def _weights_as_inputs(model):
    model.ir_version, model.opset_import[0].version = 3, 7
    model.graph.input.append(onnx.helper.make_tensor_value_info("w", 1, W.shape))


def _unused_domains(model):
    for domain in ("ai.onnx.ml", "com.microsoft.nchwc", "org.pytorch.aten"):
        model.opset_import.add(domain=domain, version=1)


def _domain_spelled_out(model):
    model.opset_import[0].domain = model.graph.node[0].domain = "ai.onnx"


def _minus_one_for_dynamic(model):
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = -1


def _stale_output_shape(model):
    model.graph.output[0].type.tensor_type.shape.dim[0].dim_value = 1


def _no_shapes(model):
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.ClearField("shape")


def _sparse_weight(model):
    (places,) = np.nonzero(W.ravel())
    parts = onnx.numpy_helper.from_array(W.flat[places], "w"), onnx.numpy_helper.from_array(places)
    model.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(*parts, W.shape))
    del model.graph.initializer[:]


@pytest.mark.parametrize(
    "habit",
    [
        _newer_ir,
        _weights_as_inputs,
        _unused_domains,
        _domain_spelled_out,
        _minus_one_for_dynamic,
        _stale_output_shape,
        _no_shapes,
        _sparse_weight,
    ],
)
def test_exporters_habits(open_on, habit):
    habit(model := matmul())
    session = open_on(model.SerializeToString())
    assert [arg.name for arg in session.get_inputs()] == ["x"]
    assert_array_equal(session.run(None, {"x": X})[0], X @ W)


def test_mutated_models_run_or_raise_our_errors(provider):
    printed, _ = python("-m", "tests.faults.mutations", "--seeds", 0, 300, "--providers", provider)
    ran, refused, findings = (int(part.split()[0]) for part in printed.splitlines()[-1].split(","))
    assert ran > 30 and refused > 30 and not findings


def _scan_count(model):
    model.graph.node[2].attribute[0].i = 2**62


def _huge_opset(model):
    model.opset_import[1].version = 2**40


def _nameless_initializer(model):
    model.graph.initializer.add(data_type=1, float_data=[1])


@pytest.mark.parametrize("damage", [_scan_count, _huge_opset, _nameless_initializer])
def test_damage_that_mutation_once_found(damage):
    damage(model := onnx.parser.parse_model(CONTROL_FLOW))
    with pytest.raises(InvalidGraph):
        InferenceSession(model, providers=[NUMPY])
