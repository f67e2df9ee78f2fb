"""Float matrix multiplications that the options ask to have computed in int8."""

import numpy as np
import onnx_ir as ir

from ortcore.plugin import attributes, constant, input_at, rank
from ortcore_openvino.building.choices import MIN_QUANTIZED_WEIGHTS
from ortcore_openvino.rewrites.editing import insert, replace

_TOP = 127


def quantize_matmul(node: ir.Node) -> bool:
    """Weights get a scale for each column now, and the input one for each row at each run."""
    x, w, given = node.inputs[0], constant(node.inputs[1]), attributes(node)
    if w is None or w.ndim != 2 or w.size < MIN_QUANTIZED_WEIGHTS:
        return False
    if (rank(x) or 0) < 2 or given.get("transA"):
        return False
    w = np.asarray(w.T if given.get("transB") else w, np.float32)
    bias, beta = None, np.float32(given.get("beta", 1))
    if (addend := input_at(node, 2)) is not None and beta:
        row = constant(addend)
        if row is None or row.shape not in [(), (1,), (1, 1), w.shape[1:], (1, w.shape[1])]:
            return False
        bias = row.ravel() * beta
    if not np.isfinite([w.min(), w.max()]).all():
        return False
    # Centred columns sum to almost nothing, so that the input's zero point adds nothing to the
    # integer sums. Taking a large share off again would cost digits, which bfloat16 cannot spare.
    means = w.mean(0, np.float64).astype(np.float32)
    steps = w - means
    reach = np.maximum(np.maximum(steps.max(0), -steps.min(0)), np.abs(means))
    scales = np.maximum(reach / _TOP, np.finfo(np.float32).tiny)
    steps /= scales
    codes = np.rint(steps, out=steps).astype(np.int8)
    operands = [x, codes, scales * np.float32(given.get("alpha", 1)), -means / scales, bias]
    replace(node.outputs[0], insert(node, "DynamicMatMul", operands))
    return True
