"""Models of one node, whose sizes only a call shows."""

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal
from onnx.helper import make_node

from ortcore.testing import make_model, open_session
from tests.plugins.native.support import NUMPY, session


def single(op_type, feed, constants=None, *, outputs=1, opset=24, fixed=0, **attributes):
    """It reads the feed, then the constants. Each input declares its last `fixed` sizes."""
    inputs = {
        name: (x.dtype, [None] * max(x.ndim - fixed, 0) + list(x.shape[-fixed:] if fixed else ()))
        for name, x in feed.items()
    }
    names = [*feed, *(constants or {})], [f"y{n}" for n in range(outputs)]
    node = make_node(op_type, *names, name="tested", **attributes)
    domains = {node.domain: 1} if node.domain else None
    return make_model([node], inputs, None, constants, opset=opset, domains=domains)


def assert_as_numpy(model, *feeds, tolerance=0.0):
    """The native provider answers each feed as the NumPy provider does."""
    native, reference = session(model), open_session(model, [NUMPY], strict=True)
    for feed in feeds:
        for found, wanted in zip(native.run(None, feed), reference.run(None, feed), strict=True):
            if tolerance:
                assert_allclose(found, wanted, tolerance, tolerance, strict=True)
            else:
                assert_array_equal(found, wanted, strict=True)


def int64(*numbers):
    return np.array(numbers, np.int64)
