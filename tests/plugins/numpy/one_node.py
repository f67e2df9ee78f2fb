"""Running a single node on the NumPy provider."""

import numpy as np
import onnx

from ortcore.testing import make_model, open_session

NUMPY = "NumPyExecutionProvider"


def session_of(op_type, *inputs, outputs=1, opset=28, **attributes):
    """A session and its read-only feed. The node is called 'subject'; None omits an input."""
    names = ["" if value is None else f"x{n}" for n, value in enumerate(inputs)]
    feed = {name: np.array(value) for name, value in zip(names, inputs) if name}
    for array in feed.values():
        array.flags.writeable = False
    results = [f"y{n}" for n in range(outputs)]
    node = onnx.helper.make_node(op_type, names, results, "subject", **attributes)
    declared = {name: (array.dtype, [None] * array.ndim) for name, array in feed.items()}
    return open_session(make_model([node], declared, opset=opset), [NUMPY], strict=True), feed


def run(op_type, *inputs, outputs=1, **attributes):
    session, feed = session_of(op_type, *inputs, outputs=outputs, **attributes)
    results = session.run(None, feed)
    return results[0] if outputs == 1 else results


def number_of(dtype):
    return onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
