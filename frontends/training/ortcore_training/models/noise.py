"""Random numbers as a hash of their position and of a key that each call is fed.

A provider's own generator has a state that no checkpoint can hold. With a hash in standard
operators, a resumed run, another provider and a shard of the batch all draw the same numbers.
"""

import math
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto

from ortcore_training.models.editing import (
    Nodes,
    attribute,
    bodies,
    is_standard,
    replace_all,
)
from ortcore_training.models.layout import FIRST_ROW, KEYS, ROWS

_UNIFORM, _NORMAL = ("RandomUniform", "RandomUniformLike"), ("RandomNormal", "RandomNormalLike")
# Odd multipliers that mix well, one for each half of a key.
_MULTIPLIERS = np.uint32(0x7FEB352D), np.uint32(0x846CA68B)


def _graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    """Inner ones first. A loop's body is left out, since it would repeat its numbers."""
    for node in graph.node:
        for body in bodies(node) if is_standard(node, "If") else ():
            yield from _graphs(body)
    yield graph


def _is_random(node: onnx.NodeProto, false_flags: Collection[str]) -> bool:
    if is_standard(node, "Dropout"):
        return any(flag and flag not in false_flags for flag in node.input[2:])
    return is_standard(node, "Bernoulli", *_UNIFORM, *_NORMAL)


def spell_random_nodes(model: onnx.ModelProto) -> int:
    """Replace them in a model of opset 18 or later. Gives the number of keys that it then needs."""
    add, draws = Nodes(model), 0
    flags = (t for t in model.graph.initializer if t.data_type == TensorProto.BOOL)
    false_flags = {t.name for t in flags if not onnx.numpy_helper.to_array(t).any()}
    for graph in _graphs(model.graph):
        add.target = []
        for node in graph.node:
            if _is_random(node, false_flags):
                (_dropout if node.op_type == "Dropout" else _numbers)(add, node, draws)
                draws += 2 if node.op_type in _NORMAL else 1
            else:
                add.target.append(node)
        replace_all(graph.node, add.target)
    if draws:
        declare = onnx.helper.make_tensor_value_info
        model.graph.input.append(declare(KEYS, TensorProto.UINT32, [draws, 2]))
        model.graph.input.extend(declare(n, TensorProto.INT64, []) for n in (ROWS, FIRST_ROW))
    return draws


def noise_feed(draws: int, seed: int, call: int, first_row: int, rows: int) -> dict[str, Any]:
    if not draws:
        return {}
    keys = np.random.SeedSequence([seed, call]).generate_state(2 * draws).reshape(draws, 2)
    return {KEYS: keys, FIRST_ROW: np.array(first_row, np.int64), ROWS: np.array(rows, np.int64)}


def _bits(add: Nodes, like: str, draw: int) -> str:
    """A uint32 for each element. Its upper bits are the best mixed."""
    size = add("Size", like)
    positions = add("Range", np.int64(0), size, np.int64(1))
    positions = add("Reshape", positions, add("Shape", like), allowzero=1)
    skipped = add("Mul", add("Div", size, ROWS), FIRST_ROW)
    key = add("Gather", KEYS, np.int64(draw))
    first, second = (add("Gather", key, np.int64(half)) for half in range(2))
    first = add("Add", first, add("Cast", skipped, to=TensorProto.UINT32))
    bits = add("Cast", positions, to=TensorProto.UINT32)
    for half, multiplier in zip((first, second), _MULTIPLIERS):
        bits = add("Add", bits, half)
        bits = add("BitwiseXor", bits, add("BitShift", bits, np.uint32(16), direction="RIGHT"))
        bits = add("Mul", bits, multiplier)
    return bits


def _fraction(add: Nodes, like: str, draw: int) -> str:
    """float32, at least 0 and below 1."""
    upper = add("BitShift", _bits(add, like, draw), np.uint32(8), direction="RIGHT")
    return add("Mul", add("Cast", upper, to=TensorProto.FLOAT), np.float32(2**-24))


def _dropout(add: Nodes, node: onnx.NodeProto, draw: int) -> None:
    x, ratio, is_training = node.input
    y, mask = [*node.output, ""][:2]
    given = ratio or np.float32(0.5)
    share = add("Where", is_training, given, add("CastLike", np.float32(0), given))
    least = add("Mul", add("Cast", share, to=TensorProto.FLOAT), np.float32(2**32))
    least = add("Cast", least, to=TensorProto.UINT32)
    mask = add("GreaterOrEqual", _bits(add, x, draw), least, output=mask)
    kept = add("Sub", add("CastLike", np.float32(1), x), add("CastLike", share, x))
    scale = add("Reciprocal", kept)
    add("Mul", add("Mul", x, add("CastLike", mask, x)), scale, output=y)


def _numbers(add: Nodes, node: onnx.NodeProto, draw: int) -> None:
    def setting(name: str, default: float) -> np.float32:
        return np.float32(attribute(node, name, default))

    shape = np.int64(attribute(node, "shape", []))
    like = node.input[0] if node.input else add("ConstantOfShape", shape)
    fraction = _fraction(add, like, draw)
    if node.op_type in _UNIFORM:
        low, high = setting("low", 0), setting("high", 1)
        drawn = add("Add", add("Mul", fraction, high - low), low)
    elif node.op_type in _NORMAL:  # By Box and Muller's method.
        logarithm = add("Log", add("Sub", np.float32(1), fraction))
        radius = add("Sqrt", add("Mul", logarithm, np.float32(-2)))
        angle = add("Mul", _fraction(add, like, draw + 1), np.float32(2 * math.pi))
        standard = add("Mul", radius, add("Cos", angle))
        drawn = add("Add", add("Mul", standard, setting("scale", 1)), setting("mean", 0))
    else:
        drawn = add("Less", fraction, add("Cast", like, to=TensorProto.FLOAT))
    if dtype := attribute(node, "dtype"):
        add("Cast", drawn, to=dtype, output=node.output[0])
    else:
        add("CastLike", drawn, like, output=node.output[0])
