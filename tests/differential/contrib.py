"""What the generators of ONNX Runtime's own operators share. It is their only oracle."""

import numpy as np

from tests.differential.case import REFERENCE

MICROSOFT = "com.microsoft"


def ort_node(draw, *inputs, slack=4, opset=None, **named):
    case = draw.node(*inputs, slack=slack, **named)
    if opset:
        case.opsets[""] = opset
    return case.distrust(REFERENCE, "it knows only the standard's operators")


def reals(draw, *shape, dtype=np.float32):
    return draw.random.normal(0, 1, shape).astype(dtype)


def codes(draw, dtype, *shape):
    # Without VNNI, ONNX Runtime's products of full-range int8 weights saturate.
    low, high = (-64, 64) if dtype == np.int8 else (0, 256)
    return np.asarray(draw.random.integers(low, high, shape), dtype)


def scales_of(draw, *shape):
    return np.asarray(draw.random.uniform(0.002, 0.02, shape), np.float32)


def byte_type(draw):
    return draw.choice([np.uint8, np.int8])


def float_type(draw):
    return draw.choice([np.float32, np.float32, np.float16])


def sizes(draw, count, most=5):
    return [draw.integer(1, most) for _ in range(count)]


def ints(draw, high, *shape, low=0):
    return np.asarray(draw.random.integers(low, high, shape), np.int32)
