"""The API against the installed ONNX Runtime, by introspection and by doing the same things."""

import inspect
import re

import numpy as np
import onnx
import pytest

import ortcore
from ortcore.api.left_out import LEFT_OUT
from ortcore.capi import onnxruntime_pybind11_state as our_state
from tests.core.api.support import CPU, ROOT, X, matmul, parse, python

peer = pytest.importorskip("onnxruntime", reason="ONNX Runtime is the reference for its own API")
their_state = peer.capi.onnxruntime_pybind11_state


def public(thing):
    return [name for name in dir(thing) if not name.startswith("_")]


NAMES = [name for name in public(peer) if callable(getattr(peer, name))]
SHARED = [name for name in NAMES if name not in LEFT_OUT]


def parameters(function):
    """None for a function from C++, whose parameters mostly have no names."""
    if not inspect.isfunction(getattr(function, "__func__", function)):
        return None
    return [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]


@pytest.mark.parametrize("name", SHARED)
def test_each_name_has_the_same_members_and_parameters(name):
    theirs, ours = getattr(peer, name), getattr(ortcore, name)
    if hasattr(theirs, "__members__"):
        assert {k: int(v) for k, v in theirs.__members__.items()} == ours.__members__
    elif isinstance(theirs, type):
        assert set(public(theirs)) <= {*dir(ours), *getattr(ours, "__dataclass_fields__", ())}
        constructed = ["__init__"] if name not in ("OrtValue", "OrtDevice") else []
        for member in (*public(theirs), *constructed):
            if expected := parameters(getattr(theirs, member)):
                assert parameters(getattr(ours, member)) == expected, member
    else:
        assert parameters(theirs) in (None, parameters(ours))


@pytest.mark.parametrize("name", sorted(LEFT_OUT))
def test_what_is_left_out_says_why_and_is_documented(name):
    assert name in NAMES
    with pytest.raises(AttributeError, match=re.escape(LEFT_OUT[name])):
        getattr(ortcore, name)
    assert f"`{name}`" in (ROOT / "docs/api.md").read_text(encoding="utf-8")


def test_every_exception_class_is_there():
    for name, kind in vars(their_state).items():
        if isinstance(kind, type) and issubclass(kind, Exception):
            assert issubclass(getattr(our_state, name), ortcore.OrtcoreError)


@pytest.mark.parametrize("kind", ["SessionOptions", "RunOptions"])
def test_options_have_the_same_defaults(kind):
    theirs, ours = getattr(peer, kind)(), getattr(ortcore, kind)()
    for name in public(theirs):
        if not callable(value := getattr(theirs, name)):
            assert getattr(ours, name) == (int(value) if hasattr(value, "name") else value), name


def test_a_model_is_described_alike():
    model = parse("""
        g (float[batch, 3, ?] x, seq(int64[2]) list, optional(float[1]) maybe, float[1] bias)
            => (float[batch, 3, ?] y, int64 count, bool given) <float[1] bias = {1}> {
            y = Add(x, bias)
            count = SequenceLength(list)
            given = OptionalHasElement(maybe)
        }""")
    model.producer_name, model.domain, model.doc_string = "maker", "org.example", "about"
    model.graph.doc_string = "about the graph"
    onnx.helper.set_model_props(model, {"alphabet": "a\nb"})

    def description(module):
        session = module.InferenceSession(model.SerializeToString(), providers=[CPU])
        args = session.get_inputs() + session.get_outputs() + session.get_overridable_initializers()
        meta = session.get_modelmeta()
        facts = [getattr(meta, name) for name in public(peer.ModelMetadata)]
        private = session._model_path, session._providers, session._provider_options
        return list(map(str, args)), facts, private

    assert description(ortcore) == description(peer)


def _open(module, model):
    return module.InferenceSession(model.SerializeToString(), providers=[CPU])


def _bound_run(module, x):
    session = _open(module, matmul())
    binding = session.io_binding()
    binding.bind_cpu_input("x", x)
    binding.bind_output("y")
    session.run_with_iobinding(binding)


MISTAKES = {
    "type": lambda m: _open(m, matmul()).run(None, {"x": X.astype(np.float64)}),
    "rank": lambda m: _open(m, matmul()).run(None, {"x": X[0]}),
    "dimension": lambda m: _open(m, matmul()).run(None, {"x": X.T}),
    "input name": lambda m: _open(m, matmul()).run(None, {"x": X, "z": X}),
    "output name": lambda m: _open(m, matmul()).run(["z"], {"x": X}),
    "one output name": lambda m: _open(m, matmul()).run("y", {"x": X}),
    "missing input": lambda m: _open(m, matmul()).run(None, {}),
    "missing input, async": lambda m: _open(m, matmul()).run_async(None, {}, print, None),
    "no file": lambda m: m.InferenceSession("no such model.onnx"),
    "not a model": lambda m: m.InferenceSession(b"not a model"),
    "not a source": lambda m: m.InferenceSession(7),
    "operator": lambda m: _open(m, parse("g (float x) => (float y) { y = Unheard(x) }")),
    "division": lambda m: _open(m, parse("g (int32[1] x) => (int32[1] y) { y = Div(x, x) }")).run(
        None, {"x": np.int32([0])}
    ),
    "bound type": lambda m: _bound_run(m, X.astype(np.float64)),
    "session entry": lambda m: m.SessionOptions().get_session_config_entry("absent"),
    "run entry": lambda m: m.RunOptions().get_run_config_entry("absent"),
    "entry type": lambda m: m.SessionOptions().add_session_config_entry("key", 1),
    "option name": lambda m: setattr(m.SessionOptions(), "intra_op_threads", 1),
    "option type": lambda m: setattr(m.SessionOptions(), "intra_op_num_threads", "1"),
    "severity": lambda m: m.set_default_logger_severity(9),
    "strings": lambda m: m.OrtValue.ortvalue_from_numpy(np.array(["a"])),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_raises_the_class_that_programs_catch(mistake):
    with pytest.raises(Exception) as theirs:
        MISTAKES[mistake](peer)
    with pytest.raises(getattr(our_state, theirs.type.__name__, theirs.type)):
        MISTAKES[mistake](ortcore)


def test_importing_ortcore_loads_nothing_heavy():
    code = "import sys, ortcore; print({'numpy', 'onnx', 'pluggy'} & set(sys.modules))"
    assert python("-c", code)[0].strip() == "set()"


def test_every_advertised_name_resolves():
    assert all(getattr(ortcore, name) is not None for name in ortcore.__all__)
    assert {"InferenceSession", "tune"} <= set(dir(ortcore))
    assert ortcore.backend.supports_device("CPU")
    assert ortcore.capi.onnxruntime_pybind11_state.Fail is ortcore.Fail
