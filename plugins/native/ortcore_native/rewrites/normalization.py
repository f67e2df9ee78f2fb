"""Layer and RMS normalization as exporters spell them, with the scale and the bias that follow."""

import onnx_ir as ir

from ortcore.plugin import (
    NormalizationPattern,
    after_idle_casts,
    before_idle_casts,
    constant,
    match_normalization,
    match_rms_normalization,
    other_operand,
    rank,
    read_only_by,
)
from ortcore_native.rewrites.editing import replace_with

# In a 16-bit type the spelled form rounds each step, and its squares overflow.
_TYPES = ir.DataType.FLOAT, ir.DataType.DOUBLE


def fuse_layer_normalization(node: ir.Node) -> bool:
    found = match_normalization(node)
    return found is not None and _fuse(node, found, True)


def fuse_rms_normalization(node: ir.Node) -> bool:
    found = match_rms_normalization(node)
    return found is not None and _fuse(node, found, False)


def _fuse(last: ir.Node, found: NormalizationPattern, is_centred: bool) -> bool:
    """The nodes that others still read stay, and the rest are dropped."""
    count = len(found.axes)
    is_trailing = found.axes == tuple(range(-count, 0)) and count <= (rank(found.x) or 0)
    if not is_trailing or found.x.dtype not in _TYPES:
        return False
    inputs: list[ir.Value | None] = [found.x]
    for op_type in ("Mul", "Add"):
        result = after_idle_casts(last.outputs[0])
        reader = read_only_by(result, op_type)
        operand = before_idle_casts(other_operand(reader, result)) if reader else None
        if reader is None or reader.graph is not last.graph or constant(operand) is None:
            break
        inputs.append(operand)
        last = reader
    options = {"axis": -count, "epsilon": found.epsilon, "centred": int(is_centred)}
    replace_with(last, "Normalization", inputs, **options)
    return True
