"""Sequences and optionals, made and read within the model."""

import numpy as np
from onnx.helper import make_node

from tests.differential.case import REFERENCE
from tests.differential.registry import generates


def _sequence_dtype(draw):
    return draw.choice([np.float32, np.float64, np.int64, np.uint8, bool, object])


def _fed_by(case, op_type, tensors):
    """The case, with its first input replaced by what `op_type` makes of `tensors`."""
    named = {f"item{n}": tensor for n, tensor in enumerate(tensors)}
    case.nodes.insert(0, make_node(op_type, list(named), ["x0"]))
    case.inputs = named | {name: x for name, x in case.inputs.items() if name != "x0"}
    return case


@generates("SequenceConstruct")
def construct(draw):
    dtype = draw.dtype()
    return draw.node(*(draw.tensor(draw.shape(), dtype) for _ in range(draw.integer(1, 3))))


@generates("SequenceAt", "SequenceErase", "SequenceInsert", "SequenceLength")
def positional(draw):
    dtype, count = _sequence_dtype(draw), draw.integer(1, 4)
    tensors = [draw.tensor(draw.shape(0, 2), dtype) for _ in range(count + 1)]
    at = draw.integer(-count - 1, count + 1)
    position = np.array(at, draw.choice([np.int32, np.int64]))
    if draw.op_type != "SequenceAt":
        position = draw.maybe(position, 0.8 * (draw.op_type != "SequenceLength"))
    inserted = tensors[count:] * (draw.op_type == "SequenceInsert")
    invalid = position is not None and not -count <= at < count + len(inserted)
    case = draw.node(0, *inserted, position, invalid=invalid)
    case.distrust(REFERENCE, "inserts at the front for a position at the end", when=at == count)
    return _fed_by(case, "SequenceConstruct", tensors[:count])


@generates("ConcatFromSequence")
def concat(draw):
    shape, dtype, new_axis = draw.shape(1, 3), _sequence_dtype(draw), draw.integer(0, 1)
    case = draw.node(0, axis=draw.axis(len(shape) + new_axis), new_axis=new_axis)
    tensors = [draw.tensor(shape, dtype) for _ in range(draw.integer(1, 3))]
    return _fed_by(case, "SequenceConstruct", tensors)


@generates("SplitToSequence")
def split(draw):
    x = draw.tensor(draw.shape(1, empty=False), draw.dtype())
    axis = draw.axis(x.ndim)
    cut = draw.integer(0, x.shape[axis])
    sizes = draw.choice([None, draw.integer(1, 3), [cut, x.shape[axis] - cut]])
    if sizes is None:
        return draw.node(x, axis=axis, keepdims=draw.flag())
    return draw.node(x, np.array(sizes, draw.dtype(1)), axis=axis)


@generates("OptionalGetElement", "OptionalHasElement")
def optional(draw):
    case = _fed_by(draw.node(0), "Optional", [draw.tensor(draw.shape(), _sequence_dtype(draw))])
    return case.distrust(REFERENCE, "leaves the element wrapped in a list")
