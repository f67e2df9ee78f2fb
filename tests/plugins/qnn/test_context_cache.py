"""Both spellings of the context cache. Nothing stale or damaged may run."""

import json

import numpy as np
import onnx
import pytest

from ortcore import errors
from ortcore.plugin import OrtcoreWarning
from ortcore.testing import assert_close, make_model
from ortcore_qnn import compiler
from ortcore_qnn.binding.backend import Backend
from ortcore_qnn.binding.graph import Graph
from tests.plugins.qnn.oracle import cpu_outputs, quantized
from tests.plugins.qnn.support import (
    IMAGE,
    open_qnn,
    quietly,
    random,
    run_python,
    small_cnn,
)


@pytest.fixture
def model(tmp_path):
    onnx.save(small_cnn(), tmp_path / "cnn.onnx")
    return tmp_path / "cnn.onnx"


@pytest.fixture
def builds(monkeypatch):
    """Gains an entry for each graph that the library compiles."""
    names, build = [], Graph.build
    monkeypatch.setattr(Graph, "build", lambda *given: names.append(given[1]) or build(*given))
    return names


@pytest.fixture
def another_build(monkeypatch):
    def upgrade():
        monkeypatch.setattr(Backend, "build", "v9.9")

    return upgrade


def check(session, model=None, feed=IMAGE):
    assert_close(session.run(None, feed), cpu_outputs(model or small_cnn(), feed), 1e-2, 1e-2)


def cached(model, **options):
    return open_qnn(model, qnn_context_cache_enable=True, **options)


def flip_bytes(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 0x10
    path.write_bytes(data)


def test_the_cache_lies_beside_the_model_and_is_reloaded(model, builds):
    check(quietly(cached, model))
    assert model.with_name("cnn.onnx.bin").is_file()
    check(quietly(cached, model))
    assert len(builds) == 1


def test_one_file_holds_every_partition_and_shape(tmp_path, builds):
    model, path = small_cnn(batch="n"), tmp_path / "new" / "cache.bin"
    for _ in range(2):
        session = quietly(cached, model, qnn_context_cache_path=path, exclude_ops="MaxPool")
        for batch in (1, 2):
            quietly(check, session, model, {"x": random(batch, 3, 8, 8)})
        assert len(builds) == 4
    assert [file.name for file in path.parent.iterdir()] == ["cache.bin"]


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (flip_bytes, "fails its checksum"),
        (lambda path: path.write_bytes(path.read_bytes()[:-9]), "fails its checksum"),
        (lambda path: path.write_bytes(path.read_bytes()[:12]), "cut short"),
        (lambda path: path.write_bytes(b""), "damaged"),
        (lambda path: path.write_bytes(b"ortc-qnn\2" + path.read_bytes()[9:]), "format version 2"),
    ],
)
def test_a_damaged_cache_is_rebuilt(model, builds, spoil, reason):
    cached(model)
    spoil(model.with_name("cnn.onnx.bin"))
    with pytest.warns(OrtcoreWarning, match=reason):
        check(cached(model))
    check(quietly(cached, model))
    assert len(builds) == 2


def test_a_cache_of_another_model_soc_or_library_is_rebuilt(model, another_build):
    cached(model)
    onnx.save(small_cnn(seed=1), model)
    with pytest.warns(OrtcoreWarning, match="another model"):
        check(cached(model), small_cnn(seed=1))
    with pytest.warns(OrtcoreWarning, match=r"another SoC \(60, not 43\)"):
        check(cached(model, soc_model=43), small_cnn(seed=1))
    another_build()
    with pytest.warns(OrtcoreWarning, match="another library build"):
        cached(model, soc_model=43)


def test_a_cache_made_by_other_code_is_rebuilt(model, builds, monkeypatch):
    cached(model)
    monkeypatch.setattr(compiler, "code_digest", lambda package: f"a later {package}")
    with pytest.warns(OrtcoreWarning, match=r"another build of ortcore .* a later ortcore_qnn"):
        check(cached(model))
    assert len(builds) == 2


def test_a_cache_path_may_start_at_the_home_folder(model, monkeypatch):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(model.parent))
    monkeypatch.chdir(model.parent)
    cached(model, qnn_context_cache_path="~/cache.bin")
    assert model.with_name("cache.bin").is_file()


@pytest.mark.parametrize("spoil", [lambda data: b"", lambda data: bytes(len(data))])
def test_a_shape_compiled_after_the_weights_file_changed_has_the_old_weights(tmp_path, spoil):
    path, weights = tmp_path / "cnn.onnx", tmp_path / "cnn.data"
    where = {"location": weights.name, "size_threshold": 0}
    onnx.save(small_cnn(batch="n"), path, save_as_external_data=True, **where)
    session, original = cached(path), weights.read_bytes()
    weights.write_bytes(spoil(original))
    check(session)
    weights.write_bytes(original)
    check(quietly(cached, path))


def test_a_cache_path_never_costs_the_user_a_file(model):
    notes = model.with_name("notes")
    notes.write_text("mine")
    with pytest.warns(OrtcoreWarning, match=r"kept as notes\.replaced"):
        check(cached(model, qnn_context_cache_path=notes))
    assert model.with_name("notes.replaced").read_text() == "mine"
    with pytest.raises(errors.InvalidArgument, match="is the model itself"):
        cached(model, qnn_context_cache_path=model)


def test_a_cache_that_cannot_be_kept_only_warns(model):
    with pytest.warns(OrtcoreWarning, match="cannot be written"):
        check(cached(model, qnn_context_cache_path=model / "under a file"))
    with pytest.warns(OrtcoreWarning, match="the model has no path"):
        check(cached(model.read_bytes()))


def write_context(model, embed=0, **options):
    open_qnn(model, config={"ep.context_enable": 1, "ep.context_embed_mode": embed}, **options)
    return model.with_name(f"{model.stem}_ctx.onnx")


@pytest.mark.parametrize("embed", [0, 1])
def test_a_context_model_opens_with_no_original(model, builds, embed):
    compiled = write_context(model, embed)
    model.unlink()
    assert model.with_name("cnn_qnn.bin").exists() != embed
    assert [node.op_type for node in onnx.load(compiled).graph.node] == ["EPContext"]
    check(quietly(open_qnn, compiled, strict=True))
    assert len(builds) == 1


def test_a_session_outlives_its_context_file(model):
    session = open_qnn(write_context(model), strict=True)
    model.with_name("cnn_qnn.bin").write_bytes(b"")
    check(session)


def test_a_context_model_keeps_other_providers_nodes(model):
    compiled = write_context(model, exclude_ops="MaxPool")
    kinds = [node.op_type for node in onnx.load(compiled).graph.node]
    assert kinds == ["EPContext", "MaxPool", "EPContext"]
    check(open_qnn(compiled, exclude_ops="MaxPool"))
    check(open_qnn(compiled, strict=True))


def test_a_context_model_keeps_its_checks_on_values(tmp_path):
    table, path = random(5, 4), tmp_path / "lookup.onnx"
    nodes = [onnx.helper.make_node("Gather", ["table", "ids"], ["y"], "lookup")]
    onnx.save(make_model(nodes, {"ids": (np.int64, [2])}, None, {"table": table}), path)
    session = open_qnn(write_context(path))
    assert_close(session.run(None, {"ids": np.array([-1, 2])}), [table[[-1, 2]]], 1e-2, 1e-2)
    for bad in (5, 2**32):
        with pytest.raises(errors.Fail, match=r"out of range|32-bit"):
            session.run(None, {"ids": np.array([0, bad])})


def test_a_context_that_does_not_fit_is_refused_with_the_reason(model, another_build):
    compiled = write_context(model, soc_model=43)
    with pytest.raises(errors.OrtcoreError, match="made for SoC model 43"):
        open_qnn(compiled)
    with pytest.warns(OrtcoreWarning, match="vtcm_mb has no effect: the model is compiled"):
        check(open_qnn(compiled, soc_model=43, vtcm_mb=4))
    another_build()
    with pytest.raises(errors.OrtcoreError, match=r"library build .* not by v9\.9"):
        open_qnn(compiled, soc_model=43)
    flip_bytes(model.with_name("cnn_qnn.bin"))
    with pytest.raises(errors.InvalidGraph, match="checksum"):
        open_qnn(compiled, soc_model=43)


# Apart from this process, because the two share the library and its choice of SoC.
PEER = """
    import json, sys, numpy, onnxruntime as ort, onnxruntime_qnn as qnn
    ort.register_execution_provider_library("QNNExecutionProvider", qnn.get_library_path())
    devices = [d for d in ort.get_ep_devices() if d.ep_name == "QNNExecutionProvider"]

    def session(path, **config):
        options = ort.SessionOptions()
        options.add_provider_for_devices(devices, {"backend_type": "htp", "soc_model": "60"})
        for key, value in config.items():
            options.add_session_config_entry("ep.context_" + key, value)
        return ort.InferenceSession(path, options)
"""


def test_onnx_runtimes_context_models_load(model):
    rounded, split = model.with_name("qdq.onnx"), model.with_name("split.onnx")
    onnx.save(quantized(model, [IMAGE]), rounded)
    two_parts = small_cnn()
    two_parts.graph.node[1].op_type = "Sinh"
    onnx.save(two_parts, split)
    script = """
    for path, embed in zip(sys.argv[1:], "010"):
        session(path, enable="1", embed_mode=embed)
    print("written")
    """
    assert run_python(PEER + script, model, rounded, split) == "written"
    for original in (model, rounded, split):
        compiled = original.with_name(f"{original.stem}_ctx.onnx")
        assert "Conv" not in {node.op_type for node in onnx.load(compiled).graph.node}
        (expected,) = cpu_outputs(str(original), IMAGE)
        actual = quietly(open_qnn, compiled).run(None, IMAGE)
        assert_close(actual, [expected], 0, 3e-2 * np.abs(expected).max())

    model.with_name("cnn_qnn.bin").write_bytes(model.with_name("split_qnn.bin").read_bytes())
    with pytest.raises(errors.OrtcoreError, match="made for another model"):
        open_qnn(model.with_name("cnn_ctx.onnx"))
    model.with_name("cnn_qnn.bin").write_bytes(b"not a context")
    with pytest.raises(errors.OrtcoreError, match="not a QNN context binary"):
        open_qnn(model.with_name("cnn_ctx.onnx"))


def test_onnx_runtime_loads_our_context_model(model):
    script = """
    x = numpy.load(sys.argv[2])
    print(session(sys.argv[1]).run(None, {"x": x})[0].ravel().tolist())
    """
    np.save(model.with_name("x.npy"), IMAGE["x"])
    printed = run_python(PEER + script, write_context(model), model.with_name("x.npy"))
    actual = np.float32([json.loads(printed)])
    assert_close([actual], cpu_outputs(str(model), IMAGE), 1e-2, 1e-2)
