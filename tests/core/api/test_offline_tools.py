"""ONNX Runtime's tools on top of the alias, against the same tools on ONNX Runtime."""

import collections

import numpy as np
import onnx
import pytest
from onnx.helper import make_node
from onnx.numpy_helper import to_array

import ortcore
from ortcore.testing import make_model
from tests.core.api.support import NUMPY, python, script

peer = pytest.importorskip("onnxruntime", reason="the tools are ONNX Runtime's")
pytest.importorskip("sympy", reason="ONNX Runtime's shape inference needs it")

METHODS = "MinMax", "Entropy", "Percentile", "Distribution"
WEIGHT_ONLY = [(f"QOperator{bits}", symmetric) for bits in (2, 4, 8) for symmetric in (0, 1)]
WEIGHT_ONLY += [("QDQ4", 0), ("QDQ4", 1)]
PROGRAM = f"""
    import os, sys
    import numpy as np, onnx
    from onnxruntime import quantization as q
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
    from onnxruntime.tools.symbolic_shape_infer import SymbolicShapeInference
    from onnxruntime.transformers import float16, optimizer

    class Samples(q.CalibrationDataReader):
        def __init__(self):
            self.left = iter(np.random.default_rng(0).standard_normal((4, 2, 3, 5, 5), np.float32))

        def get_next(self):
            return next(({{"x": x}} for x in self.left), None)

    os.chdir(sys.argv[1])
    q.quant_pre_process("../model.onnx", "prepared.onnx")
    q.quantize_dynamic("../model.onnx", "dynamic.onnx", op_types_to_quantize=["MatMul"])
    for name in {METHODS}:
        method = q.CalibrationMethod[name]
        q.quantize_static("prepared.onnx", f"{{name}}.onnx", Samples(), calibrate_method=method)
    for form, symmetric in {WEIGHT_ONLY}:
        quantizer = MatMulNBitsQuantizer(
            "../model.onnx", bits=int(form[-1]), block_size=16, is_symmetric=bool(symmetric),
            quant_format=q.QuantFormat[form[:-1]],
        )
        quantizer.process()
        onnx.save(quantizer.model.model, f"{{form}}{{symmetric}}.onnx")
    onnx.save(SymbolicShapeInference.infer_shapes(onnx.load("../model.onnx")), "shapes.onnx")
    onnx.save(float16.convert_float_to_float16(onnx.load("../model.onnx")), "half.onnx")
    optimizer.optimize_model("../model.onnx", opt_level=0).save_model_to_file("fused.onnx")
    files = [getattr(module, "__file__", None) or "" for module in list(sys.modules.values())]
    print(any(file.endswith((".so", ".pyd")) and "onnxruntime" in file for file in files))
"""
FEED = {"x": np.random.default_rng(1).standard_normal((2, 3, 5, 5), np.float32)}


def small_network():
    rng = np.random.default_rng(0)
    shapes = {"filters": (5, 3, 3, 3), "w": (45, 7), "scale": 5, "shift": 5, "mean": 5}
    weights = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    weights["variance"] = rng.uniform(0.5, 2, 5).astype(np.float32)
    nodes = [
        make_node("Conv", ["x", "filters"], ["c"]),
        make_node("BatchNormalization", ["c", "scale", "shift", "mean", "variance"], ["n"]),
        make_node("Identity", ["n"], ["same"]),
        make_node("Tanh", ["same"], ["t"]),
        make_node("Flatten", ["t"], ["f"]),
        make_node("MatMul", ["f", "w"], ["y"]),
    ]
    inputs, outputs = {"x": (np.float32, ["n", 3, 5, 5])}, {"y": (np.float32, ["n", 7])}
    model = make_model(nodes, inputs, outputs, weights, opset=21)
    model.ir_version = 10
    return model


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """Gives a file of the tools' as they wrote it on ortcore, and on ONNX Runtime."""
    folder = tmp_path_factory.mktemp("tools")
    onnx.save(small_network(), folder / "model.onnx")
    program = script(folder, PROGRAM)
    for side, launcher in {"ours": ("-m", "ortcore.as_onnxruntime"), "theirs": ()}.items():
        (folder / side).mkdir()
        printed, _ = python(*launcher, program, folder / side, ORTCORE_PROVIDERS=NUMPY)
        is_native_loaded = printed.split()[-1] == "True"
        assert is_native_loaded == (side == "theirs")
    return lambda name: [onnx.load(folder / side / f"{name}.onnx") for side in ("ours", "theirs")]


def operators(model):
    return collections.Counter(node.op_type for node in model.graph.node)


@pytest.mark.parametrize("name", ["dynamic", "shapes", "half", "fused"])
def test_tools_that_run_no_model_write_the_same_graph(written, name):
    ours, theirs = written(name)
    assert ours.graph == theirs.graph


def test_preprocessing_folds_batch_normalization(written):
    ours, theirs = written("prepared")
    assert operators(ours) == operators(theirs) and "BatchNormalization" not in operators(ours)
    actual, exact = (
        peer.InferenceSession(model.SerializeToString()).run(None, FEED)[0]
        for model in (ours, small_network())
    )
    np.testing.assert_allclose(actual, exact, atol=1e-4)


@pytest.mark.parametrize("method", METHODS)
def test_calibration_finds_the_same_scales(written, method):
    def scales(model):
        found = (to_array(t) for t in model.graph.initializer if t.name.endswith("_scale"))
        return sorted(scale.item() for scale in found)

    ours, theirs = written(method)
    assert operators(ours) == operators(theirs) and scales(ours)
    np.testing.assert_allclose(scales(ours), scales(theirs), rtol=1e-5)


@pytest.mark.parametrize(("form", "symmetric"), WEIGHT_ONLY)
def test_weight_only_quantizers_round_alike(written, form, symmetric):
    ours, theirs = written(f"{form}{symmetric}")
    assert ours.graph.node == theirs.graph.node
    actual, expected = (
        ortcore.InferenceSession(model, providers=[NUMPY]).run(None, FEED)[0]
        for model in (ours, theirs)
    )
    np.testing.assert_array_equal(actual, expected)


def test_without_onnx_runtime_the_error_says_what_to_install(tmp_path):
    program = """
        import importlib, os, sys
        import pytest
        import onnxruntime

        onnxruntime.InferenceSession
        sys.path[:] = [p for p in sys.path if not os.path.isdir(f"{p}/onnxruntime/quantization")]
        for tool in ("quantization", "quantization.quantize", "transformers.optimizer", "tools"):
            with pytest.raises(ModuleNotFoundError, match="pip install onnxruntime"):
                importlib.import_module(f"onnxruntime.{tool}")
        print("refused")
    """
    assert python("-m", "ortcore.as_onnxruntime", script(tmp_path, program))[0] == "refused\n"
