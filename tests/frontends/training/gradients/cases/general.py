"""Arithmetic, data movement, reductions and losses."""

import numpy as np
from onnx import TensorProto

from tests.frontends.training.gradients.cases.drawing import ints
from tests.frontends.training.gradients.checking import Case, Fed, Fixed


def elementwise(r):
    a, b, c = r.sizes(3)
    anywhere = """
        Abs Asinh Atan Ceil Cos Cosh Elu Erf Exp Floor Gelu HardSigmoid Identity LeakyRelu Mish Neg
        Relu Round Selu Shrink Sigmoid Sign Sin Sinh Softplus Softsign Tanh ThresholdedRelu Hardmax
    """
    for name in anywhere.split():
        yield Case(name, [r(a, b)])
    for name in ("Acos", "Asin", "Atanh", "Tan"):
        yield Case(name, [r(a, b) * 0.45])
    for name in ("Acosh", "Log", "Reciprocal", "Sqrt"):
        yield Case(name, [r.positive(a, b) + 0.6])
    for name in ("Log1p", "Expm1"):
        yield Case(name, [r.positive(a, b)], opset=29, no_peer="its opset is too new")
    yield Case("Celu", [r(a, b)], {"alpha": 0.7}, opset=28, no_peer="its opset is too new")
    yield Case("Gelu", [r(a, b)], {"approximate": "tanh"})
    yield Case("HardSwish", [r(a, b, c) * 3])
    yield Case("Swish", [r(a, b)], {"alpha": 1.5}, opset=24)
    yield Case("PRelu", [r(a, b, c), r(b, 1)])
    yield Case("Cast", [r(a)], {"to": TensorProto.DOUBLE})
    yield Case("CastLike", [r(a), r(b)])
    yield Case("EyeLike", [r(a, a)])
    for name in ("Shape", "Size"):
        yield Case(name, [r(a, b)])
    for name in ("Add", "Sub", "Mul", "Div", "Pow", "Max", "Min", "Sum", "Mean"):
        yield Case(name, [r.positive(a, 1, c), r.positive(b, 1)])
    for name in ("Max", "Sum"):
        yield Case(name, [r(a, b), r(), r(1, b)])
    yield Case("Mod", [r(a, b) * 3, r.positive(b)], {"fmod": 1})
    for exponent in (2.0, 3.0, 0.0, 4.0):
        yield Case("Pow", [r(a, b), Fixed(exponent)])
    yield Case("Pow", [r(a, b), ints(5)])
    yield Case("Clip", [r(a, b, c), np.array(-0.9), np.array(0.8)])
    yield Case("Clip", [r(a, b, c), None, np.array(0.8)])
    yield Case("Clip", [r(a, b, c)], {"min": -0.5}, opset=9)
    yield Case("Where", [Fed(r.flags(a, 1, 1)), r(b, c), r(c)])
    yield Case("Dropout", [r(a, b), Fixed(0.4)])
    yield Case("Dropout", [r(a, b), Fixed(0.4), Fed(np.array(False))], outputs="y-")
    yield Case("Dropout", [r(a, b)], {"ratio": 0.3}, opset=10)
    for name in ("Softmax", "LogSoftmax"):
        yield Case(name, [r(a, b, c)], {"axis": 1})
        yield Case(name, [r(a, b, c)], opset=11)


def products(r):
    a, b, m, k, n = r.sizes(5)
    for left, right in [
        ((m, k), (k, n)),
        ((a, b, m, k), (k, n)),
        ((m, k), (a, k, n)),
        ((a, 1, m, k), (b, k, n)),
        ((k,), (a, k, n)),
        ((a, m, k), (k,)),
        ((k,), (k, n)),
        ((k,), (k,)),
    ]:
        yield Case("MatMul", [r(*left), r(*right)])
    for turn_a, turn_b, bias in [(0, 0, (n,)), (0, 1, (m, 1)), (1, 0, ()), (1, 1, (m, n))]:
        given = {"transA": turn_a, "transB": turn_b, "alpha": 0.5, "beta": 2.0}
        left, right = (k, m) if turn_a else (m, k), (n, k) if turn_b else (k, n)
        yield Case("Gemm", [r(*left), r(*right), r(*bias)], given)
    yield Case("Gemm", [r(m, k), r(k, n)])
    for left in ((k,), (a, k, m)):
        operands = [r(*left), r(n, k), r(n)]
        yield Case("Gemm", operands, given, opset=29, no_peer="its opset is too new")
    for equation, *shapes in [
        ("bik,bjk->bij", (a, m, k), (a, n, k)),
        ("...ik, ...kj", (a, 1, m, k), (a, b, k, n)),
        ("ij,jk,k->i", (m, k), (k, n), (n,)),
        ("ijk->ki", (m, k, n)),
        ("ii,ij->j", (m, m), (m, n)),
        ("ij,k->", (m, n), (k,)),
    ]:
        yield Case("Einsum", [r(*shape) for shape in shapes], {"equation": equation})


def movement(r):
    a, b, c = r.sizes(3)
    yield Case("Reshape", [r(a, b, c), ints(0, -1)])
    yield Case("Flatten", [r(a, b, c)], {"axis": 2})
    yield Case("Squeeze", [r(a, 1, c), ints(1)])
    yield Case("Squeeze", [r(a, 1, c)], {"axes": [1]}, opset=11)
    yield Case("Unsqueeze", [r(a, b), ints(-1, 0)])
    yield Case("Unsqueeze", [r(a, b)], {"axes": [1]}, opset=7)
    yield Case("Transpose", [r(a, b, c)], {"perm": [1, 2, 0]})
    yield Case("Transpose", [r(a, b, c)])
    yield Case("Expand", [r(b, 1), Fed(ints(a, 1, c))])
    yield Case("Tile", [r(a, b, c), ints(2, 1, 3)])
    yield Case("Tile", [r(a, b), Fed(ints(2, 3))])
    yield Case("Concat", [r(a, b), Fixed(r(a, 1)), r(a, c)], {"axis": -1})
    yield Case("Split", [r(a, b + c + 1), ints(b, 1, c)], {"axis": 1}, "y-y")
    yield Case("Split", [r(5, b)], {"num_outputs": 2}, "yy")
    yield Case("Split", [r(2 * a, b)], {}, "-y", opset=13)
    yield Case("Split", [r(a + b)], {"split": [a, b]}, "yy", opset=11)
    yield Case("Trilu", [r(a, b, c), np.array(1)], {"upper": 0})
    yield Case("ReverseSequence", [r(4, 2, c), ints(3, 2)])
    yield Case("Slice", [r(a + 3, b, c + 2), ints(1, -3), ints(-1, 99), ints(0, -1)])
    yield Case("Slice", [r(a + 3, b + 3), Fed(ints(-99, 2)), Fed(ints(2, 4))])
    yield Case("Slice", [r(a + 4, b + 2), ints(-2, 1), ints(-99, 3), ints(0, 1), ints(-2, 1)])
    yield Case("Slice", [r(a, b + 3), *map(Fed, (ints(1), ints(9), ints(1), ints(2)))])
    yield Case("Slice", [r(a, b + 3)], {"starts": [1], "ends": [3], "axes": [1]}, opset=9)
    yield Case("Pad", [r(a, b + 1), ints(1, -1, 2, 1), r()])
    yield Case("Pad", [r(a, b), Fed(ints(1, 2)), None, ints(-1)])
    yield Case("Pad", [r(a, b)], {"pads": [1, 0, 0, 2], "value": 0.5}, opset=10)
    for mode in ("reflect", "edge", "wrap"):
        yield Case("Pad", [r(a + 1, b + 1), ints(2, 0, 1, 2)], {"mode": mode})
    for mode in ("DCR", "CRD"):
        yield Case("DepthToSpace", [r(a, 8, b, c)], {"blocksize": 2, "mode": mode})
    yield Case("SpaceToDepth", [r(a, 2, 2 * b, 2 * c)], {"blocksize": 2})
    yield Case("CenterCropPad", [r(a + 3, b), ints(a, b + 3)])


def indexing(r):
    a, b, c = r.sizes(3)
    yield Case("Gather", [r(a, b), Fed(r.indices(a, 3, 4))])
    yield Case("Gather", [r(a, b, c), r.indices(b, 5)], {"axis": -2})
    yield Case("Gather", [r(a, b, c), np.array(-1, np.int32)], {"axis": 2})
    yield Case("GatherElements", [r(a, b), Fed(r.indices(b, a, 6))], {"axis": 1})
    yield Case("GatherND", [r(a, b, c), r.indices(2, 5, 2)])
    yield Case("GatherND", [r(a, b, c), r.indices(b, a, 4, 1)], {"batch_dims": 1})
    yield Case("Compress", [r(a, 3), Fed(np.array([True, False, True]))], {"axis": 1})
    yield Case("TopK", [r(a, b + 2), ints(2)], outputs="y-")
    yield Case("TopK", [r(a + 2, b)], {"k": 2, "axis": 0}, "y-", opset=9)
    distinct = ints([2, 0], [-2, 2])
    yield Case("ScatterElements", [r(3, b), distinct, r(2, 2)])
    yield Case("Scatter", [r(a, 3), ints([2, 0], [1, 2]), r(2, 2)], {"axis": 1}, opset=9)
    yield Case("ScatterND", [r(3, b), ints([2], [0]), r(2, b)])
    for reduction in ("add", "max", "min"):
        given = {"reduction": reduction}
        yield Case("ScatterElements", [r(a, b), r.indices(a, 5, b), r(5, b)], given)
        yield Case("ScatterND", [r(a, b), r.indices(a, 5, 1), r(5, b)], given)


def reductions(r):
    a, b, c = r.sizes(3)
    names = "L1 L2 LogSum LogSumExp Max Mean Min Prod Sum SumSquare"
    for name in names.split():
        draw = r.positive if name == "LogSum" else r
        yield Case(f"Reduce{name}", [draw(a, b, c), ints(-1, 0)], {"keepdims": 0})
        yield Case(f"Reduce{name}", [draw(a, b, c)], {"axes": [1]}, opset=11)
    yield Case("ReduceMean", [r(a, b)], {"keepdims": 0})
    yield Case("ReduceMean", [r(a, b, c), Fed(ints(1))], {"keepdims": 0})
    yield Case("ReduceSum", [r(a, b)], {"noop_with_empty_axes": 1})
    yield Case("ReduceProd", [r(3, 3) * [[0, 1, 1], [0, 0, 1], [1, 1, 1]], ints(1)])
    yield Case("CumSum", [r(a, b), np.array(1)], {"exclusive": 1})
    yield Case("CumSum", [r(a, b), np.array(0)], {"reverse": 1})


def normalizations(r):
    a, b, c, d = r.sizes(4, least=3)
    yield Case("LayerNormalization", [r(a, b, c), r(c), r(c)])
    yield Case("LayerNormalization", [r(a, b, c), r(b, c)], {"axis": 1, "epsilon": 0.1})
    yield Case("LayerNormalization", [r(a, b), r(b), r(b)], outputs="yyy", is_rounded=True)
    yield Case("RMSNormalization", [r(a, b, c), r(c)], opset=23)
    yield Case("InstanceNormalization", [r(a, b, c, d), r(b), r(b)])
    yield Case("GroupNormalization", [r(a, 6, c), r(6), r(6)], {"num_groups": 2})
    yield Case("GroupNormalization", [r(a, 6, c, d), r(3), r(3)], {"num_groups": 3}, opset=18)
    operands = [r(a, b, c), r(b), r(b), r(b), r.positive(b)]
    yield Case("BatchNormalization", operands)
    yield Case("BatchNormalization", operands, opset=7)
    yield Case("BatchNormalization", operands, {"training_mode": 1}, "y--")
    yield Case("BatchNormalization", operands, {"training_mode": 1}, "yyy")
    yield Case("BatchNormalization", operands, {}, "y----", opset=12)
    yield Case("MeanVarianceNormalization", [r(a, b, c, d)], {"axes": [0, 2]})
    yield Case("LRN", [r(a, 5, c, d)], {"size": 3, "alpha": 0.5})
    for p in (1, 2):
        yield Case("LpNormalization", [r(a, b, c)], {"axis": 1, "p": p})


def losses(r):
    n, classes, d = r.sizes(3, least=3)
    labels = Fed(abs(r.indices(classes - 1, n + 3, d)))
    for name in ("SoftmaxCrossEntropyLoss", "NegativeLogLikelihoodLoss"):
        scores, weights = r(n + 3, classes, d), r.positive(classes)
        yield Case(name, [scores[..., 0], Fed(labels.array[:, 0])], opset=12)
        yield Case(name, [scores, labels, Fixed(weights)], {"ignore_index": 1})
        yield Case(name, [scores, labels, weights], {"ignore_index": 1})
        yield Case(name, [scores, labels], {"reduction": "none"})
        ignored = Fed(np.where(labels.array == 1, -100, labels.array))
        yield Case(name, [scores, ignored], {"reduction": "sum", "ignore_index": -100})
    yield Case("SoftmaxCrossEntropyLoss", [scores, labels], outputs="yy")


FAMILIES = elementwise, products, movement, indexing, reductions, normalizations, losses
