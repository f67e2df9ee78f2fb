"""EPContext models, written and loaded through a provider whose compiled form is a few floats."""

import numpy as np
import onnx
import pytest
from onnx.helper import make_node

import ortcore
from ortcore import errors
from ortcore.api.options import SessionOptions
from ortcore.graph import saved_model
from ortcore.plugin import (
    Claim,
    Compiled,
    CompileError,
    Declined,
    Executable,
    Needs,
    OrtcoreWarning,
    Provider,
    Refusal,
    constant,
)
from ortcore.testing import assert_close, make_model


class Scale(Executable):
    def __init__(self, factors):
        self.factors = factors

    def __call__(self, inputs, run):
        if np.isnan(inputs[0]).any():
            raise Declined("it has no NaN")
        return [inputs[0] * self.factors]

    def export(self):
        return Compiled(self.factors.tobytes(), {"chip": 7})


class Scaler(Provider):
    """Takes chains of Mul by constants."""

    name = "ScalerExecutionProvider"
    needs = Needs.SHAPES
    chip = 7

    def claim(self, graph, free, context):
        for node in free:
            saved = Compiled.of(node)
            ours = saved.attributes["source"] == self.name if saved else node.op_type == "Mul"
            yield Claim(node) if ours else Refusal(node, "operator", "only Mul")

    def compile(self, part, context):
        factors = np.ones(3, np.float32)
        for node in part.graph:
            if node.name == "cursed":
                raise CompileError("it is cursed", [node])
            saved = Compiled.of(node)
            if saved and saved.attributes.get("chip", self.chip) != self.chip:
                raise CompileError(f"it was made for chip {saved.attributes['chip']}")
            factors *= np.frombuffer(saved.data, np.float32) if saved else constant(node.inputs[1])
        return Scale(factors)


class NewerScaler(Scaler):
    chip = 8


PROVIDERS = [Scaler, "NumPyExecutionProvider"]
X = np.float32([[1, 2, 3], [-4, 5, 6]])
A, B, C = np.float32([2, 3, 5]), np.float32([10.5, 20.5, 30.5]), np.float32([-1, 0.5, 4])
EXPECTED = [(X * A + B) * C]


@pytest.fixture
def original(tmp_path):
    nodes = [
        make_node("Mul", ["x", "a"], ["scaled"]),
        make_node("Add", ["scaled", "b"], ["shifted"]),
        make_node("Mul", ["shifted", "c"], ["y"]),
    ]
    model = make_model(nodes, {"x": (np.float32, ["n", 3])}, constants={"a": A, "b": B, "c": C})
    onnx.helper.set_model_props(model, {"labels": "cat,dog"})
    onnx.save(model, tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


def compile_model(model, providers=PROVIDERS, n=2, **entries):
    options = SessionOptions()
    if n:
        options.add_free_dimension_override_by_name("n", n)
    for key, value in {"enable": 1, **entries}.items():
        options.add_session_config_entry(f"ep.context_{key}", str(value))
    return ortcore.InferenceSession(model, options, providers)


def run(model, providers=PROVIDERS, x=X):
    return ortcore.InferenceSession(model, providers=providers).run(None, {"x": x})


def names(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.fixture
def compiled(original):
    compile_model(original)
    return original.with_name("model_ctx.onnx")


def set_attribute(path, name, value):
    model = onnx.load(path)
    (attribute,) = (a for a in model.graph.node[0].attribute if a.name == name)
    attribute.CopyFrom(onnx.helper.make_attribute(name, value))
    onnx.save(model, path)


def test_saved_partitions_become_nodes_and_the_rest_stays(original, compiled):
    side_files = ["model_scaler.bin", "model_scaler_1.bin"]
    assert names(original.parent) == ["model.onnx", "model_ctx.onnx", *side_files]
    model = onnx.load(compiled)
    assert [node.op_type for node in model.graph.node] == ["EPContext", "Add", "EPContext"]
    assert [tensor.name for tensor in model.graph.initializer] == ["b"]
    assert {entry.key: entry.value for entry in model.metadata_props} == {"labels": "cat,dog"}
    original.unlink()
    assert_close(run(compiled), EXPECTED)


def test_an_embedded_model_is_one_file_and_loads_from_bytes(original, tmp_path):
    target = tmp_path / "new folder" / "small.onnx"
    session = compile_model(original.read_bytes(), file_path=target, embed_mode=1)
    assert_close(session.run(None, {"x": X}), EXPECTED)
    assert names(target.parent) == ["small.onnx"]
    assert_close(run(target.read_bytes()), EXPECTED)


def test_large_remaining_weights_go_to_a_file(original, monkeypatch):
    monkeypatch.setattr(saved_model, "_MAX_INLINE_WEIGHT_BYTES", 0)
    monkeypatch.setattr(saved_model, "_SMALL_WEIGHT_BYTES", 0)
    compile_model(original)
    assert original.with_name("model_weights.bin").read_bytes().startswith(B.tobytes())
    assert_close(run(original.with_name("model_ctx.onnx")), EXPECTED)


def test_what_survives_a_failed_compilation_is_saved(tmp_path):
    nodes = [make_node("Mul", ["x", "a"], ["t"]), make_node("Mul", ["t", "b"], ["y"], "cursed")]
    model, target = make_model(nodes, {"x": X}, constants={"a": A, "b": B}), tmp_path / "m.onnx"
    with pytest.warns(OrtcoreWarning, match="cursed"):
        compile_model(model, file_path=target)
    assert [node.op_type for node in onnx.load(target).graph.node] == ["EPContext", "Mul"]
    with pytest.warns(OrtcoreWarning, match="cursed"):
        assert_close(run(target), [X * A * B])


def test_the_options_that_wrote_a_model_open_it(compiled):
    before = names(compiled.parent)
    assert_close(compile_model(compiled).run(None, {"x": X}), EXPECTED)
    assert names(compiled.parent) == before


def test_an_existing_model_is_never_replaced(original, compiled):
    before = compiled.read_bytes()
    with pytest.raises(errors.Fail, match="exists already"):
        compile_model(original, embed_mode=1)
    assert compiled.read_bytes() == before


def test_requests_that_cannot_be_met_say_why_and_write_nothing(original):
    with pytest.raises(errors.InvalidArgument, match=r"'x' has the shape \['n', 3\]"):
        compile_model(original, n=None)
    with pytest.raises(errors.InvalidArgument, match=r"needs ep\.context_file_path"):
        compile_model(original.read_bytes())
    with pytest.raises(errors.InvalidArgument, match="must be 0 or 1"):
        compile_model(original, embed_mode=2)
    with pytest.raises(errors.Fail, match="cannot be written"):
        compile_model(original, file_path=original / "under a file.onnx")
    with pytest.warns(OrtcoreWarning, match="wrote nothing.*no compiled form"):
        compile_model(original, ["NumPyExecutionProvider"])
    assert names(original.parent) == ["model.onnx"]


def test_a_side_file_of_another_model_is_refused(compiled):
    compiled.with_name("model_scaler.bin").write_bytes(C.tobytes())
    with pytest.raises(errors.InvalidGraph, match=r"checksum.*model_scaler\.bin"):
        run(compiled)


@pytest.mark.parametrize("data", [A, B])
def test_damage_inside_the_model_is_refused(original, data):
    compile_model(original, embed_mode=1)
    whole = original.with_name("model_ctx.onnx").read_bytes()
    with pytest.raises(errors.InvalidGraph, match="checksum"):
        run(whole.replace(data.tobytes(), (data + 1).tobytes()))


@pytest.mark.parametrize(
    ("attribute", "value", "error", "message"),
    [
        ("chip", 8, errors.InvalidGraph, "checksum"),
        ("ortcore_format_version", 2, errors.InvalidGraph, "format version 2"),
        ("ep_cache_context", "../model_scaler.bin", errors.InvalidGraph, "outside the model's"),
        ("ep_cache_context", "gone.bin", errors.NoSuchFile, "gone.bin"),
        ("ep_cache_context", "", errors.InvalidGraph, "has no ep_cache_context"),
    ],
)
def test_an_altered_node_is_refused(compiled, attribute, value, error, message):
    set_attribute(compiled, attribute, value)
    with pytest.raises(error, match=message):
        run(compiled)


def test_with_nothing_to_fall_back_on_the_reason_is_an_error(compiled):
    with pytest.raises(errors.NotImplemented, match="compiled by ScalerExecutionProvider"):
        run(compiled, ["NumPyExecutionProvider"])
    with pytest.raises(errors.NotImplemented, match="made for chip 7"):
        run(compiled, [NewerScaler, "NumPyExecutionProvider"])
    with pytest.raises(errors.Fail, match="it has no NaN"):
        run(compiled, x=X * np.nan)


def test_onnx_runtimes_nodes_have_no_checksum_and_share_a_main_context():
    common = {"domain": "com.microsoft", "source": Scaler.name}
    nodes = [
        make_node("EPContext", ["x"], ["t"], ep_cache_context=A.tobytes(), **common),
        make_node("EPContext", ["t"], ["y"], main_context=0, **common),
    ]
    assert_close(run(make_model(nodes, {"x": X}, {"y": X})), [X * A * A])
    with pytest.raises(errors.InvalidGraph, match="no main context"):
        run(make_model(nodes[1:], {"t": X}, {"y": X}))


def test_a_wholly_compiled_model_starts_no_idle_member_of_the_chain(tmp_path):
    model = make_model([make_node("Mul", ["x", "a"], ["y"])], {"x": X}, constants={"a": A})
    compile_model(model, file_path=tmp_path / "whole.onnx")
    session = ortcore.InferenceSession(tmp_path / "whole.onnx", providers=[Scaler])
    started = [seat.provider.name for seat in session._engine.selection.started]
    assert started == [Scaler.name, "NumPyExecutionProvider"]
    assert_close(session.run(None, {"x": X}), [X * A])
