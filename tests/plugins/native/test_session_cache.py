"""Sessions that open from the cache."""

import importlib
import json
import os
import pickle
import shutil

import numpy as np
import onnx
import pytest
from numpy.testing import assert_array_equal
from onnx.helper import make_node

import ortcore
from ortcore.api import installation
from ortcore.api.session_cache import CachedEngine
from ortcore.graph import digests
from ortcore.plugin import code_digest
from ortcore.testing import make_model
from tests.core.api.support import NUMPY, parse, python, script, whole
from tests.plugins.native.support import NATIVE

pytestmark = pytest.mark.unguarded

W, X = whole(40, 30, seed=1), whole(3, 40)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ORTCORE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def save(path, weight=W, *, external=False):
    nodes = [make_node("MatMul", ["x", "w"], ["y"], name="multiply")]
    model = make_model(nodes, {"x": (np.float32, ["n", 40])}, None, {"w": weight})
    model.producer_name = "maker"
    path.with_name("data").unlink(missing_ok=True)
    onnx.save(model, path, save_as_external_data=external, location="data")
    return path


def opened(path, *, cached, options=None, providers=(NATIVE, NUMPY)):
    session = ortcore.InferenceSession(path, options, providers)
    assert isinstance(session._engine, CachedEngine) == cached
    return session


def described(session):
    ports = [
        (arg.name, arg.type, arg.shape) for arg in session.get_inputs() + session.get_outputs()
    ]
    assigned = [part.get_nodes() for part in session.get_provider_graph_assignment_info()]
    facts = session.get_modelmeta(), session.get_provider_options(), session.explain().to_dict()
    return ports, assigned, facts


def test_a_cached_session_is_the_same_and_outlives_its_files(tmp_path, cache):
    path = save(tmp_path / "model.onnx", external=True)
    first, second = opened(path, cached=False), opened(path, cached=True)
    path.write_bytes(b"")
    (tmp_path / "data").write_bytes(b"")
    shutil.rmtree(cache, ignore_errors=True)
    assert described(second) == described(first)
    twin = pickle.loads(pickle.dumps(second))
    assert_array_equal([s.run(None, {"x": X})[0] for s in (second, twin)], [X @ W] * 2)
    second.set_providers([NUMPY])
    assert_array_equal(second.run(None, {"x": X})[0], X @ W)


PROGRAM = """
    import sys, numpy as np, ortcore

    providers = ortcore.get_available_providers() if sys.argv[2:] else None
    session = ortcore.InferenceSession(sys.argv[1], providers=providers)
    binding = session.io_binding()
    binding.bind_ortvalue_input("x", ortcore.OrtValue.ortvalue_from_numpy(np.ones((1, 40), "f")))
    binding.bind_output("y")
    session.run_with_iobinding(binding)
    print(binding.get_outputs()[0].numpy().sum(), len(session.explain().partitions))
    print(sorted({"onnx", "onnx_ir", "sympy", "openvino"} & {*sys.modules}))
"""


@pytest.mark.parametrize("providers", [[], ["available"]])
def test_a_second_process_imports_no_onnx(tmp_path, providers):
    arguments = script(tmp_path, PROGRAM), save(tmp_path / "model.onnx"), *providers
    first, second = (python(*arguments)[0].splitlines() for _ in range(2))
    assert first[0] == second[0] == f"{W.sum()} 1"
    assert ("onnx_ir" in first[1], second[1]) == (True, "[]")


OPEN_LATE = """
    import sys, threading, numpy as np

    def work():
        threading.main_thread().join()
        import ortcore

        options = ortcore.SessionOptions(intra_op_num_threads=2)
        session = ortcore.InferenceSession(sys.argv[1], options)
        print(session.run(None, {"x": np.ones((1, 40), "f")})[0].sum())

    threading.Thread(target=work).start()
"""


def test_a_thread_that_outlives_the_main_one_opens_sessions(tmp_path):
    path = save(tmp_path / "model.onnx")
    assert python(script(tmp_path, OPEN_LATE), path) == (f"{W.sum()}\n", "")


USE_SYMPY_LATE = """
    import sys, ortcore

    ortcore.InferenceSession(sys.argv[1])
    print("sympy" in sys.modules)
    import onnx_ir, sympy

    print((onnx_ir.SymbolicDim("n") + 1).evaluate({"n": 2}), sympy.sqrt(16))
"""


def test_sympy_is_imported_only_by_a_program_that_uses_it(tmp_path):
    printed, _ = python(script(tmp_path, USE_SYMPY_LATE), save(tmp_path / "model.onnx"))
    assert printed.split() == ["False", "3", "4"]


def test_entries_follow_the_installed_plugins(tmp_path, monkeypatch):
    monkeypatch.setattr(digests, "_OLD_NANOSECONDS", 0)
    monkeypatch.syspath_prepend(site := tmp_path / "site")
    monkeypatch.setattr(installation, "_digest", "")
    path = save(tmp_path / "model.onnx")

    def start_twice():
        for cached in (False, True):
            installation._digest = ""
            code_digest.cache_clear()
            importlib.invalidate_caches()
            opened(path, cached=cached)

    start_twice()
    (metadata := site / "added-1.dist-info").mkdir(parents=True)
    (metadata / "METADATA").write_text("Name: added\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("[ortcore]\nadded = added\n")
    for code in ("", "# changed"):
        (site / "added.py").write_text(code)
        start_twice()


@pytest.mark.parametrize("external", [False, True])
def test_entries_follow_the_contents(tmp_path, external, monkeypatch):
    monkeypatch.setattr(digests, "_OLD_NANOSECONDS", 0)
    path = save(tmp_path / "model.onnx", external=external)
    opened(path, cached=False)
    (tmp_path / "copy").mkdir()
    opened(save(tmp_path / "copy/other.onnx", external=external), cached=True)
    times = {file: file.stat() for file in tmp_path.glob("[md]*")}
    save(path, -W, external=external)
    for file, status in times.items():
        os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert_array_equal(opened(path, cached=False).run(None, {"x": X})[0], X @ -W)


def test_entries_follow_the_options(tmp_path):
    path = save(tmp_path / "model.onnx")
    opened(path, cached=False)
    opened(path, cached=True, options=ortcore.SessionOptions(intra_op_num_threads=1))
    fixed = ortcore.SessionOptions()
    fixed.add_free_dimension_override_by_name("n", 3)
    replaced = ortcore.SessionOptions()
    replaced.add_initializer("w", ortcore.OrtValue.ortvalue_from_numpy(-W))
    for cached in (False, True):
        assert opened(path, cached=cached, options=fixed).get_inputs()[0].shape == [3, 40]
        assert_array_equal(
            opened(path, cached=False, options=replaced).run(None, {"x": X})[0], X @ -W
        )
        opened(path, cached=False, providers=[(NATIVE, {"exclude_ops": "MatMul"}), NUMPY])


def test_a_model_given_as_bytes_leaves_no_weights(tmp_path, cache):
    data = save(tmp_path / "model.onnx", weight := whole(40, 60_000)).read_bytes()
    for options in ({}, {}, {"cache_dir": cache}):
        opened(data, cached=False, providers=[(NATIVE, options)])
    assert all(file.stat().st_size < weight.nbytes / 100 for file in cache.glob("*"))


def test_damage_to_any_file_is_a_miss(tmp_path, cache):
    path = save(tmp_path / "model.onnx")
    opened(path, cached=False)
    outcomes = set()
    intact = {file: file.read_bytes() for file in cache.iterdir()}
    for file in intact:
        for other, contents in intact.items():
            other.unlink(missing_ok=True)
            other.write_bytes(contents)
        data = bytearray(intact[file])
        data[len(data) // 3] ^= 1
        file.unlink()
        file.write_bytes(data)
        session = ortcore.InferenceSession(path, providers=[NATIVE, NUMPY])
        assert_array_equal(session.run(None, {"x": X})[0], X @ W)
        outcomes.add(isinstance(session._engine, CachedEngine))
        assert_array_equal(pickle.loads(pickle.dumps(session)).run(None, {"x": X})[0], X @ W)
    assert outcomes == {False, True}


@pytest.mark.skipif(not hasattr(os, "getuid"), reason="Windows has no such permissions")
def test_the_folder_is_private_and_a_shared_one_is_not_read(tmp_path, cache):
    path = save(tmp_path / "model.onnx")
    opened(path, cached=False)
    assert cache.stat().st_mode & 0o077 == 0
    assert all(file.stat().st_mode & 0o077 == 0 for file in cache.iterdir())
    cache.chmod(0o777)
    opened(path, cached=False)
    assert "others can write" in python("-m", "ortcore", "cache")[0]
    with pytest.warns(ortcore.OrtcoreWarning, match="others can write"):
        opened(path, cached=False, providers=[(NATIVE, {"cache_dir": cache})])


@pytest.mark.skipif(os.name == "nt", reason="Windows has no umask")
def test_a_named_folder_serves_under_a_generous_umask(tmp_path):
    path, before = save(tmp_path / "model.onnx"), os.umask(0o002)
    try:
        for cached in (False, True):
            opened(path, cached=cached, providers=[(NATIVE, {"cache_dir": tmp_path / "named"})])
    finally:
        os.umask(before)


@pytest.mark.filterwarnings("error")
def test_a_cache_that_cannot_be_written_is_silent(tmp_path, cache):
    cache.write_text("a file is in the way")
    path = save(tmp_path / "model.onnx")
    for _ in range(2):
        assert_array_equal(opened(path, cached=False).run(None, {"x": X})[0], X @ W)


def test_declined_and_departing_calls_are_answered_from_the_stored_model(tmp_path):
    model = parse("""g (float[n] x, float[2] w, int64[2] s) => (float[a, b] y, int64 big)
        <float[2] w = {1, 2}, int64 huge = {4611686018427387904}> {
        both = Concat <axis = 0> (x, w) [fold] y = Reshape(both, s)
        n = Size(x) big = Mul(n, huge) }""")
    onnx.save(model, path := tmp_path / "model.onnx")
    opened(path, cached=False)
    session, x = opened(path, cached=True), np.float32([5, 6, 7, 8, 9])
    path.unlink()
    with pytest.raises(ortcore.InvalidArgument, match="fold"):
        session.run(None, {"x": x[:1], "s": [2, 2]})
    with pytest.warns(ortcore.FallbackWarning, match="overflows"):
        y, big = session.run(None, {"x": x, "s": [1, 7]})
    assert (y.tolist(), big.item()) == ([[5, 6, 7, 8, 9, 1, 2]], 2**62)
    assert session.run(["y"], {"x": x[:1], "s": [3, 1], "w": x[3:]})[0].tolist() == [[5], [8], [9]]


def test_the_command_shows_and_clears_it(tmp_path, cache):
    opened(save(tmp_path / "model.onnx"), cached=False)
    (cache / "notes.txt").write_text("not ortcore's")
    shown, cleared = (
        json.loads(python("-m", "ortcore", "cache", "--json", *flags)[0])
        for flags in ([], ["--clear"])
    )
    assert shown["folder"] == str(cache) and shown["bytes"] > W.nbytes
    assert (cleared["entries"], os.listdir(cache)) == (0, ["notes.txt"])
