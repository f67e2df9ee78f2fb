"""Starting, options, claims and fallback."""

import csv
import os

import numpy as np
import pytest
from onnx.helper import make_node

import ortcore
from ortcore import errors
from ortcore.plugin import FallbackWarning, OrtcoreWarning
from ortcore.testing import assert_close, make_model
from ortcore_qnn import provider
from ortcore_qnn.binding.graph import Graph
from ortcore_qnn.binding.library import QnnError
from ortcore_qnn.binding.locate import find_backend, is_simulator
from tests.plugins.qnn.oracle import cpu_outputs
from tests.plugins.qnn.support import (
    IMAGE,
    QNN,
    on_qnn,
    open_qnn,
    quietly,
    random,
    reasons,
    run_python,
    small_cnn,
)

simulator_only = pytest.mark.skipif(not is_simulator(), reason="this machine has a real NPU")


def check(session):
    assert_close(session.run(None, IMAGE), cpu_outputs(small_cnn(), IMAGE), 1e-2, 1e-2)


@simulator_only
def test_the_simulator_runs_only_when_named():
    assert QNN not in ortcore.get_available_providers()
    session = quietly(open_qnn, small_cnn())
    assert session.get_providers()[0] == QNN
    assert session.explain().partitions[0].device == "HTP simulator"


@pytest.mark.parametrize(
    "options",
    [
        {"backend_path": "QnnHtp.dll"},
        {"backend_path": "libQnnHtp.so"},
        {"backend_type": "HTP"},
        {"soc_model": "43"},
        {"vtcm_mb": "4", "htp_graph_finalization_optimization_mode": "3"},
    ],
)
def test_onnx_runtimes_options_are_taken(options):
    check(quietly(open_qnn, small_cnn(), strict=True, **options))


def test_backend_path_needs_no_other_copy_of_the_library(monkeypatch):
    monkeypatch.setattr(provider, "find_backend", lambda: None)
    with pytest.warns(FallbackWarning, match=r"not found.*\[qnn\]"):
        assert not on_qnn(open_qnn(small_cnn()))
    check(open_qnn(small_cnn(), strict=True, backend_path=find_backend()))


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"backend_path": "no/such/libQnnHtp.so"}, "was not found"),
        ({"backend_path": __file__}, "does not load as a QNN library"),
        ({"backend_type": "cpu"}, "only 'htp' is supported"),
    ],
)
def test_a_library_that_cannot_start_warns_and_falls_back(options, reason):
    with pytest.warns(FallbackWarning, match=reason):
        session = open_qnn(small_cnn(), **options)
    assert QNN not in session.get_providers()
    check(session)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"backend_path": "QnnHtp.dll", "backend_type": "htp"}, "not both"),
        ({"soc_model": 123456}, "does not know SoC model 123456"),
        ({"vtcm_mb": -1}, "vtcm_mb is -1"),
        ({"htp_performance_mode": "warp"}, "one of default, burst"),
    ],
)
def test_a_bad_option_is_an_error(options, reason):
    with pytest.raises(errors.InvalidArgument, match=reason):
        open_qnn(small_cnn(), **options)
    check(open_qnn(small_cnn(), strict=True))


@simulator_only
@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("htp_performance_mode", "burst"),
        ("rpc_control_latency", "100"),
        ("profiling_level", "basic"),
        ("qnn_context_cache_path", "unused.bin"),
        ("enable_htp_fp16_precision", "0"),
    ],
)
def test_an_option_that_cannot_take_effect_says_so_once(option, value):
    with pytest.warns(OrtcoreWarning, match=f"{option} has no effect") as caught:
        check(open_qnn(small_cnn(), strict=True, **{option: value}))
    assert len(caught) == 1


@pytest.mark.parametrize("level", ["basic", "detailed"])
def test_the_librarys_profile_goes_to_a_file(tmp_path, level):
    path = tmp_path / "profile.csv"
    check(quietly(open_qnn, small_cnn(), profiling_level=level, profiling_file_path=path))
    rows = list(csv.DictReader(path.read_text().splitlines()))
    assert any(row["unit"] == "microseconds" and int(row["value"]) > 0 for row in rows)


def test_a_refusal_has_the_librarys_reason():
    x = random(2, 3).astype(np.float64)
    session = quietly(open_qnn, make_model([make_node("Add", ["x", "x"], ["y"])], {"x": x}))
    assert_close(session.run(None, {"x": x}), [x + x])
    assert not on_qnn(session)
    assert "error 3110: Unsupported input/output datatypes" in reasons(session)


def test_a_failure_at_finalize_moves_only_the_culprit(monkeypatch):
    build = Graph.build

    def failing(backend, name, network, *tuning):
        if any(op.type == "PoolMax2d" for op in network.ops):
            raise QnnError("graphFinalize failed with error 1002")
        return build(backend, name, network, *tuning)

    monkeypatch.setattr(Graph, "build", failing)
    with pytest.warns(FallbackWarning, match="MaxPool.*1002"):
        session = open_qnn(small_cnn())
    check(session)
    assert [len(part) for part in on_qnn(session)] == [2, 5]


def test_shapes_are_specialised_and_variants_bounded():
    session = open_qnn(make_model([make_node("Relu", ["x"], ["y"])], {"x": (np.float32, ["n"])}))
    for size in (*range(1, 12), 0, 1):
        x = random(size)
        assert_close(quietly(session.run, None, {"x": x}), [np.maximum(x, 0)], 1e-2, 1e-2)
    assert "variants kept: 8" in str(session.explain())


FORK = """
    import os, sys, warnings
    import numpy as np
    from onnx.helper import make_node
    from ortcore.testing import make_model, open_session

    warnings.simplefilter("ignore")
    model = make_model([make_node("Relu", ["x"], ["y"])], {"x": (np.float32, ["n"])})
    providers = ["QNNExecutionProvider", "NumPyExecutionProvider"]

    def works(session, size):
        x = np.arange(size, dtype=np.float32) - 1
        return np.allclose(session.run(None, {"x": x})[0], np.maximum(x, 0), 1e-2)

    session = open_session(model, providers)
    assert works(session, 3) and "onnxruntime" not in sys.modules
    if not (child := os.fork()):
        good = works(session, 3) and works(session, 4) and works(open_session(model, providers), 3)
        sys.exit(0 if good else 1)
    print(os.waitpid(child, 0)[1], works(session, 5))
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system has no fork")
def test_a_forked_child_falls_back_and_exits():
    assert run_python(FORK) == "0 True"
