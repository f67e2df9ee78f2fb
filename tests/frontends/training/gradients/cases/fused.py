"""ONNX Runtime's own operators, and quantized weights."""

import numpy as np

from tests.frontends.training.gradients.cases.drawing import ints
from tests.frontends.training.gradients.checking import Case, Fed, Fixed


def own(op_type, *arguments, **options):
    return Case(f"com.microsoft.{op_type}", *arguments, **options)


def dense(r):
    a, b, c, d = r.sizes(4)
    yield Case("Affine", [r(a, b)], {"alpha": 0.5, "beta": 1.0}, opset=7)
    yield Case("ImageScaler", [r(a, 2, b, c)], {"bias": [1.0, -1.0], "scale": 0.5}, opset=7)
    yield own("Gelu", [r(a, b)])
    yield own("BiasGelu", [r(a, b), r(b)])
    yield own("FastGelu", [r(a, b), r(b)])
    yield own("QuickGelu", [r(a, b)], {"alpha": 1.5})
    yield own("FusedMatMul", [r(a, b, c), r(a, d, c)], {"transB": 1, "alpha": 0.5})
    turned = {"transA": 1, "transBatchA": 1, "transBatchB": 1}
    yield own("FusedMatMul", [r(c, a, b), r(c, a, d)], turned)
    given = {"transB": 1, "activation": "LeakyRelu", "activation_alpha": 0.25}
    yield own("FusedGemm", [r(a, b), r(c, b), r(c)], given)
    operands = [r(a, b, 5), r(c, b, 2), r(c), r(a, c, 4)]
    for name, parameters in (("Clip", [-1.0, 2.0]), ("HardSigmoid", [0.25, 0.5])):
        given = {"kernel_shape": [2], "activation": name, "activation_params": parameters}
        yield own("FusedConv", operands, given)


def normalizations(r):
    n, length, size = r.sizes(3, least=3)
    x = r(n, length, size)
    yield Case("SimplifiedLayerNormalization", [x, r(size)])
    operands = [x, r(1, length, size), r(size), r(size)]
    yield own("SkipLayerNormalization", [*operands, r(size)], {}, "y--y")
    yield own("SkipSimplifiedLayerNormalization", operands, {}, "y--y")
    ids, segments, mask = (Fed(np.int32(r.random.integers(0, k, (n, length)))) for k in (4, 2, 2))
    tables = [r(4, size), r(length + 1, size), r(2, size), r(size), r(size)]
    yield own("EmbedLayerNormalization", [ids, segments, *tables, mask], {}, "yyy")


def attention(r):
    n, length, keys = r.sizes(3)
    x, w, b = r(n, length, 4), r(4, 12) / 2, r(12)
    ones = np.int32(r.flags(n, length) | (np.arange(length) == 0))
    heads = {"num_heads": 2}
    yield own("Attention", [x, w, b, Fed(ones), None, r(1, 2, length, length)], heads)
    yield own("Attention", [x, w, b, Fed(ones.sum(1, np.int32))], {**heads, "scale": 0.5})
    bounds = Fed(np.int32([length] * n + [1] * n))
    yield own("Attention", [x, w, b, bounds], {**heads, "qkv_hidden_sizes": [2, 2, 8]})
    past = r(2, n, 2, keys, 2)
    yield own("Attention", [x, w, b, None, past], {**heads, "unidirectional": 1}, "yy")
    yield own("MultiHeadAttention", [x, r(n, keys, 4), r(n, keys, 6), r(14)], heads)
    yield own("MultiHeadAttention", [r(n, length, 2, 3, 2), None, None, b, Fed(ones)], heads)
    operands = [x, r(n, length, 4), r(n, length, 4), None, None, None, *past]
    yield own("MultiHeadAttention", operands, {**heads, "unidirectional": 1}, "yyy")


def decoding(r):
    n, length, old = r.sizes(3)
    cos, sin = Fixed(r(12, 2)), Fixed(r(12, 2))
    yield own("RotaryEmbedding", [r(n, length, 8), Fed(ints(2)), cos, sin])
    operands = [r(n, 2, length, 6), Fed(abs(r.indices(9, n, length))), cos, sin]
    yield own(
        "RotaryEmbedding", operands, {"interleaved": 1, "rotary_embedding_dim": 4, "num_heads": 2}
    )

    def lengths(total, padded):
        last = np.int32([total - 1] + [total - 1 - padded] * (n - 1))
        return Fed(last), Fed(np.array(total, np.int32))

    heads, name = {"num_heads": 4, "kv_num_heads": 2}, "GroupQueryAttention"
    empty = [r(n, 2, 0, 4), r(n, 2, 0, 4)]
    operands = [r(n, length, 32), None, None, *empty, *lengths(length, 1), cos, sin]
    yield own(name, operands, {**heads, "do_rotary": 1}, "yyy")
    qkv = [r(n, length, 16), r(n, length, 8), r(n, length, 8)]
    given = {**heads, "local_window_size": 2, "softcap": 2.0, "smooth_softmax": 1, "scale": 0.4}
    yield own(name, [*qkv, None, None, *lengths(length, 0)], given, "y--")
    total = old + length
    operands = [*qkv, r(n, 2, old, 4), r(n, 2, old, 4), *lengths(total, 1), cos, sin]
    given = {**heads, "do_rotary": 1, "rotary_interleaved": 1}
    yield own(name, operands, given, "yyy")
    positions = Fed(abs(r.indices(9, n, length)))
    more = [positions, r(n, 1, length, total), r(4), None, None, r(4), r(4)]
    yield own(name, operands + more, given, "y--", is_rounded=True)


def quantized(r):
    a, b = r.sizes(2)

    def codes(*shape):
        return r.random.integers(0, 256, shape, np.uint8)

    def small(*shape):
        return r.random.integers(0, 8, shape, np.uint8)

    yield Case("DequantizeLinear", [small(a, b), r(), small()], only=np.float32)
    yield Case("DequantizeLinear", [small(a, b), r(a)], {"axis": 0}, only=np.float32)
    operands = [small(a, 5), r(a, 3), small(a, 3)]
    yield Case("DequantizeLinear", operands, {"block_size": 2}, only=np.float32)
    yield own("DequantizeLinear", [small(a, b), r(b), small(b)], only=np.float32)
    for bits, size, zeros, groups in [
        (4, 32, None, None),
        (4, 40, codes(3 * 2), None),
        (8, 20, codes(3 * 2), None),
        (2, 32, None, None),
        (4, 32, Fixed(r.positive(3, 2)), None),
        (4, 32, None, np.int32(r.random.permutation(32) // 16)),
    ]:
        blocks = -(-size // 16)
        weights = codes(3, blocks, 2 * bits), Fixed(r(3, blocks) / 2**bits / 4)
        given = {"K": size, "N": 3, "bits": bits, "block_size": 16}
        operands = [r(a, b, size), *weights, zeros, groups, r(3)]
        yield own("MatMulNBits", operands, given, only=np.float32)


FAMILIES = dense, normalizations, attention, decoding, quantized
