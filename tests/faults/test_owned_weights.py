"""A session owns its weights: nothing that happens to their source reaches it, or the cache."""

import os
import pickle
import tracemalloc

import numpy as np
import onnx
import pytest
from numpy.testing import assert_array_equal
from onnx.helper import make_graph, make_node

import ortcore
from ortcore.contract.cache import BlobCache
from ortcore.graph import source, storage
from ortcore.graph.flat import weights_of
from ortcore.graph.model import load
from ortcore.testing import make_model
from tests.core.api.support import NUMPY, matmul, python, script, whole

# 8 MiB, from which a cache keeps a copy.
W, X = whole(2048, 1024), whole(2, 2048, seed=1)


def save(folder, model, external=True):
    folder.mkdir(exist_ok=True)
    where = {"location": "model.data", "convert_attribute": True}
    onnx.save(model, folder / "model.onnx", save_as_external_data=external, **where)
    return folder / "model.onnx"


def overwrite(path, keep_time=False):
    """Negate the weight in place."""
    before, data = path.stat(), np.fromfile(path, np.uint8)
    start = data.tobytes().index(W.tobytes()[:64])
    data[start : start + W.nbytes].view(np.float32)[:] *= -1
    with path.open("r+b") as file:
        file.write(data)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns + (0 if keep_time else 10**10)))


def cached(folder):
    options = ortcore.SessionOptions()
    options.add_session_config_entry("session.cache_dir", str(folder))
    return options


def in_constant():
    constant = make_node("Constant", [], ["w"], value=onnx.numpy_helper.from_array(W, "w"))
    return make_model([constant, make_node("MatMul", ["x", "w"], ["y"])], {"x": X})


def in_body():
    def branch(name, weight):
        nodes, result = [make_node("MatMul", ["x", name], ["p"])], onnx.ValueInfoProto(name="p")
        return make_graph(nodes, name, [], [result], [onnx.numpy_helper.from_array(weight, name)])

    branches = {"then_branch": branch("w", W), "else_branch": branch("v", W[:, :1])}
    return make_model([make_node("If", ["c"], ["y"], **branches)], {"x": X}, None, {"c": True})


@pytest.mark.parametrize("external", [False, True])
@pytest.mark.parametrize("build", [lambda: matmul(W), in_constant, in_body])
@pytest.mark.parametrize("cache", [False, True])
def test_overwritten_and_deleted_files_change_no_answer(tmp_path, build, external, cache):
    path = save(tmp_path / "model", build(), external)
    options = cached(tmp_path / "cache") if cache else None
    session = ortcore.InferenceSession(path, options, [NUMPY])
    overwrite(path.with_suffix(".data") if external else path)
    assert_array_equal(session.run(None, {"x": X})[0], X @ W)
    assert_array_equal(
        ortcore.InferenceSession(path, options, [NUMPY]).run(None, {"x": X})[0], X @ -W
    )
    for file in path.parent.iterdir():
        file.unlink()
    session.set_providers([NUMPY])
    assert_array_equal(pickle.loads(pickle.dumps(session)).run(None, {"x": X})[0], X @ W)


def test_truncated_files_do_not_kill_the_process(tmp_path, provider):
    path = save(tmp_path / "model", matmul(W))
    program = """
        import os, pathlib, sys, numpy as np, ortcore
        session = ortcore.InferenceSession(sys.argv[1], providers=[sys.argv[2]])
        for file in pathlib.Path(sys.argv[1]).parent.iterdir():
            os.truncate(file, 0)
        session.set_providers([sys.argv[2]])
        print(session.run(None, {"x": np.ones((1, 2048), "f4")})[0].sum())"""
    assert float(python(script(tmp_path, program), path, provider)[0]) == W.sum()


def test_a_compiled_model_outlives_its_files(tmp_path):
    pytest.importorskip("openvino")
    (compiled := tmp_path / "compiled").mkdir()
    ortcore.ModelCompiler(ortcore.SessionOptions(), matmul(W)).compile_to_file(compiled / "m.onnx")
    session = ortcore.InferenceSession(compiled / "m.onnx")
    assert len(list(compiled.iterdir())) > 1
    for file in compiled.iterdir():
        file.write_bytes(b"")
    session.set_providers(None)
    assert_array_equal(session.run(None, {"x": X})[0], X @ W)


@pytest.mark.parametrize("external", [False, True])
@pytest.mark.parametrize("keep_time", [False, True])
def test_a_file_that_changes_during_the_load_does_not_poison_the_cache(
    tmp_path, monkeypatch, external, keep_time
):
    live, intact = (save(tmp_path / name, matmul(W), external) for name in ("live", "intact"))
    cache, get = BlobCache(tmp_path / "cache"), BlobCache.get

    def overwrite_between_passes(self, key):
        monkeypatch.undo()
        overwrite(live.with_suffix(".data") if external else live, keep_time)
        return get(self, key)

    monkeypatch.setattr(BlobCache, "get", overwrite_between_passes)
    if keep_time:
        assert_array_equal(weights_of(load(live, cache=cache).graph)["w"], -W)
    else:
        with pytest.raises(ortcore.OrtcoreError, match="changed while it was being read"):
            load(live, cache=cache)
    assert_array_equal(weights_of(load(intact, cache=cache).graph)["w"], W)


def test_a_model_that_is_truncated_while_it_is_parsed_is_an_error(tmp_path, monkeypatch):
    path, split = save(tmp_path, matmul(W), external=False), source.split_weights
    monkeypatch.setattr(source, "split_weights", lambda data: os.truncate(path, 0) or split(data))
    with pytest.raises(ortcore.InvalidProtobuf, match="changed while"):
        load(path)


@pytest.mark.parametrize("setting", ["option", "entry"])
def test_a_cache_under_the_home_folder_holds_external_weights(tmp_path, monkeypatch, setting):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path))
    monkeypatch.chdir(save(tmp_path / "model", matmul(W)).parent)
    if setting == "option":
        providers = [("CPUExecutionProvider", {"cache_dir": "~/cache"})]
        ortcore.InferenceSession("model.onnx", None, providers)
    else:
        ortcore.InferenceSession("model.onnx", cached("~/cache"), [NUMPY])
    assert any(file.read_bytes().startswith(W.tobytes()) for file in (tmp_path / "cache").iterdir())
    assert not os.path.exists("~")


@pytest.mark.parametrize("external", [False, True])
@pytest.mark.parametrize("is_writable", [False, True])
def test_large_weights_wait_in_a_temporary_file(tmp_path, monkeypatch, external, is_writable):
    monkeypatch.setattr(storage, "_MIN_SPILLED_BYTES", W.nbytes)
    monkeypatch.setenv("ORTCORE_CACHE_DIR", str(cache := tmp_path / "cache"))
    if not is_writable:
        cache.write_text("a file is in the way")
    path = save(tmp_path / "model", matmul(W), external)
    tracemalloc.start()
    try:
        session = ortcore.InferenceSession(path, providers=[NUMPY])
        held = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert (held < W.nbytes) == is_writable
    for file in path.parent.iterdir():
        os.truncate(file, 0)
    assert_array_equal(session.run(None, {"x": X})[0], X @ W)
    assert sum(file.stat().st_size for file in cache.glob("*")) < W.nbytes / 8


def test_only_the_bytes_in_use_are_read_once_and_aligned(tmp_path):
    """The file has other models' data too, and tensors at an odd offset that share their bytes."""
    (tmp_path / "data").write_bytes(bytes(W.nbytes + 3) + W.tobytes() + bytes(W.nbytes))
    parts = {"w": (0, 2048), "tied": (0, 2048), "most": (16, 2048), "none": (9, 9)}
    model = make_model([make_node("Concat", list(parts), ["y"], axis=0)], {})
    for name, (start, stop) in parts.items():
        tensor = model.graph.initializer.add(name=name, data_type=1, dims=W[start:stop].shape)
        tensor.data_location = onnx.TensorProto.EXTERNAL
        tensor.external_data.add(key="location", value="data")
        tensor.external_data.add(key="offset", value=str(W.nbytes + 3 + W[:start].nbytes))
    tracemalloc.start()
    try:
        weights = weights_of(load(model, folder=tmp_path).graph)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert W.nbytes <= peak < 1.25 * W.nbytes
    for name, (start, stop) in parts.items():
        assert_array_equal(weights[name], W[start:stop])
    assert weights["w"].ctypes.data % 64 == 0 and not weights["w"].flags.writeable


@pytest.mark.parametrize("way", ["bytearray", "memoryview", "proto", "file", "initializer"])
def test_a_buffer_may_be_reused_once_the_session_is_open(open_on, tmp_path, way):
    options, model, buffer = ortcore.SessionOptions(), matmul(W), bytearray(W.tobytes())
    if way in ("bytearray", "memoryview"):
        buffer = bytearray(model.SerializeToString())
        model = buffer if way == "bytearray" else memoryview(buffer)
    elif way != "proto":
        model = save(tmp_path, model).read_bytes()
    if way == "file":
        options.add_external_initializers_from_files_in_memory(["model.data"], [buffer], [W.nbytes])
    if way == "initializer":
        value = ortcore.OrtValue.ortvalue_from_numpy(np.frombuffer(buffer, "f4").reshape(W.shape))
        options.add_external_initializers(["w"], [value])
    session = open_on(model, options)
    buffer[:] = bytes(len(buffer))
    if way == "proto":
        model.graph.initializer[0].raw_data = bytes(buffer)
    assert_array_equal(session.run(None, {"x": X})[0], X @ W)
