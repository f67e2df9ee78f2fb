"""What `optimized_model_filepath` writes."""

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ortcore
from tests.core.api.support import NUMPY, W, X, matmul, parse, whole

FILE_ENTRY = "session.optimized_model_external_initializers_file_name"
SIZE_ENTRY = "session.optimized_model_external_initializers_min_size_in_bytes"


def optimized(model, path, entries=(), level=99):
    options = ortcore.SessionOptions()
    options.optimized_model_filepath, options.graph_optimization_level = path, level
    for entry in dict(entries).items():
        options.add_session_config_entry(*entry)
    ortcore.InferenceSession(model, options, [NUMPY])
    onnx.checker.check_model(path, full_check=True)
    return onnx.load(path, load_external_data=False)


def run(model, **feed):
    return ortcore.InferenceSession(model, providers=[NUMPY]).run(None, feed)


@pytest.mark.parametrize(
    ("outputs", "level", "expected"),
    [
        ("float[1, 2, 3] y", 1, ["Conv"]),
        ("float[1, 2, 3] y", 0, ["Dropout", "Cast", "Conv", "BatchNormalization"]),
        ("float[1, 2, 3] y, float[1, 2, 3] c", 99, ["Conv", "BatchNormalization"]),
    ],
)
def test_batch_normalization_is_folded_where_nothing_else_reads_its_input(
    tmp_path, outputs, level, expected
):
    model = parse(f"""
        g (float[1, 1, 4] x) => ({outputs})
            <float[2, 1, 2] w = {{1, -2, 3, 4}}, float[2] b = {{5, 6}}, float[2] v = {{2, 9}},
             float[2] scale = {{3, -1}}, float[2] shift = {{0.5, 7}}> {{
            kept = Dropout(x)
            same = Cast <to = 1> (kept)
            c = Conv(same, w, b)
            y = BatchNormalization <epsilon = 0.25> (c, scale, shift, v, v)
        }}""")
    path, x = tmp_path / "small.onnx", whole(1, 1, 4)
    assert [node.op_type for node in optimized(model, path, level=level).graph.node] == expected
    assert_allclose(run(path, x=x), run(model, x=x), atol=1e-5)


def test_cast_like_becomes_cast(tmp_path):
    model = parse("g (float[2] x, int32[1] like) => (int32[2] y) { y = CastLike(x, like) }")
    path = tmp_path / "small.onnx"
    assert [node.op_type for node in optimized(model, path).graph.node] == ["Cast"]
    assert run(path, x=np.float32([1.5, -2]), like=np.int32([0]))[0].tolist() == [1, -2]


@pytest.mark.parametrize(("least", "is_apart"), [(W.nbytes, True), (W.nbytes + 1, False)])
def test_weights_from_a_size_on_go_to_the_named_file(tmp_path, least, is_apart):
    path = tmp_path / "small.onnx"
    written = optimized(matmul(), path, {FILE_ENTRY: "data/w.bin", SIZE_ENTRY: str(least)})
    assert bool(written.graph.initializer[0].external_data) == is_apart
    assert (tmp_path / "data/w.bin").exists() == is_apart
    assert_array_equal(run(path, x=np.array(X))[0], X @ W)


@pytest.mark.parametrize(
    "entries",
    [{FILE_ENTRY: "../w.bin"}, {FILE_ENTRY: "small.onnx"}, {FILE_ENTRY: "w", SIZE_ENTRY: "-1"}],
)
def test_bad_entries_are_refused(tmp_path, entries):
    with pytest.raises(ortcore.InvalidArgument, match="external_initializers"):
        optimized(matmul(), tmp_path / "inner/small.onnx", entries)
    assert not list(tmp_path.iterdir())
