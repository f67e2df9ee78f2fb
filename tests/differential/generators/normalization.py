"""Normalization, the softmax family and losses."""

import numpy as np

from tests.differential.case import ORT, REFERENCE
from tests.differential.generators.products import finite
from tests.differential.registry import generates


def _epsilon(draw):
    return draw.choice([None, 1e-3, 0.5])


@generates("Softmax", "LogSoftmax", "Hardmax")
def softmax(draw):
    shape, invalid = draw.shape(2, 4), draw.chance(0.05)
    x = draw.tensor(shape, draw.dtype(), special=draw.op_type != "Hardmax")
    axis = len(shape) + 1 if invalid else draw.maybe(draw.axis(len(shape)))
    case = draw.node(x, axis=axis, invalid=invalid)
    is_undefined = draw.op_type == "LogSoftmax" and not (x.astype(float) < np.inf).all()
    case.distrust(
        ORT, "gives -inf where the definition gives NaN", is_undefined and x.dtype == np.float64
    )
    case.distrust(REFERENCE, "gives -inf where the definition gives NaN", is_undefined)
    return case.distrust(
        REFERENCE, "runs the newest definition at every version", draw.version < 13
    )


@generates("LayerNormalization", "RMSNormalization")
def trailing_normalization(draw):
    shape, dtype, invalid = (draw.size(), *draw.shape(1, 3, empty=False)), draw.dtype(), False
    axis = draw.maybe(draw.signed(draw.integer(1, len(shape) - 1), len(shape)))
    scale = shape[axis or -1 :]
    if draw.chance(0.3):
        scale = draw.broadcastable(scale)
    elif invalid := draw.chance(0.05):
        scale = (shape[-1] + 1,)
    is_layer = draw.op_type == "LayerNormalization"
    return draw.node(
        finite(draw, shape, dtype),
        finite(draw, scale, dtype),
        draw.maybe(finite(draw, scale, dtype)) if is_layer else None,
        axis=axis,
        epsilon=_epsilon(draw),
        outputs=draw.choice([1, 3]) if is_layer else 1,
        slack=10,
        invalid=invalid,
    )


@generates("InstanceNormalization", "GroupNormalization")
def channel_normalization(draw):
    groups, dtype, invalid = draw.integer(1, 3), draw.dtype(), draw.chance(0.05)
    channels = groups * draw.integer(1, 3)
    return draw.node(
        finite(draw, (draw.size(False), channels, 4, *draw.shape(0, 2, empty=False)), dtype),
        finite(draw, channels + invalid, dtype),
        finite(draw, channels, dtype),
        epsilon=_epsilon(draw),
        **({"num_groups": groups} if draw.op_type == "GroupNormalization" else {}),
        slack=10,
        invalid=invalid,
    )


@generates("BatchNormalization")
def batch_normalization(draw):
    shape, dtype = draw.shape(2, 4, empty=False), draw.dtype()
    training = draw.version >= 14 and draw.chance(0.4)
    spatial = draw.flag() if draw.version == 7 else None
    each = shape[1:] if spatial == 0 else shape[1:2]
    case = draw.node(
        *(finite(draw, size, dtype) for size in (shape, each, each, each)),
        abs(finite(draw, each, dtype)),
        epsilon=_epsilon(draw),
        momentum=draw.maybe(0.7),
        spatial=spatial,
        training_mode=int(training),
        outputs=3 if training else 1,
        slack=10,
    )
    return case.distrust(REFERENCE, "always trains at version 9", draw.version == 9)


@generates("MeanVarianceNormalization")
def mean_variance_normalization(draw):
    x = draw.random.normal(size=[draw.integer(3, 4) for _ in range(4)]).astype(draw.dtype())
    return draw.node(x, axes=draw.maybe(draw.axes(4, 2)), epsilon=_epsilon(draw), slack=10)


@generates("LpNormalization")
def lp_normalization(draw):
    x = finite(draw, draw.shape(1), draw.dtype())
    return draw.node(x, axis=draw.maybe(draw.axis(x.ndim)), p=draw.choice([None, 1, 2]))


@generates("LRN")
def lrn(draw):
    return draw.node(
        finite(draw, draw.shape(4, 4, empty=False), draw.dtype()),
        size=draw.integer(1, 7),
        alpha=draw.maybe(0.5),
        beta=draw.maybe(0.4),
        bias=draw.maybe(2.0),
    )


@generates("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss")
def loss(draw):
    shape, dtype = draw.shape(2, 4, empty=False), draw.dtype()
    target = draw.random.integers(0, shape[1], (shape[0], *shape[2:])).astype(draw.dtype(1))
    ignored, invalid = draw.choice([None, None, -100, 0, 50]), draw.chance(0.1)
    if ignored is not None:
        target[draw.random.random(target.shape) < 0.3] = ignored
    if invalid:
        target.flat[0] = shape[1]
    return draw.node(
        finite(draw, shape, dtype),
        target,
        draw.maybe(draw.random.uniform(0.5, 2, shape[1]).astype(dtype)),
        ignore_index=ignored,
        reduction=draw.choice([None, "none", "sum"]),
        outputs=draw.integer(1, len(draw.schema.outputs)),
        slack=4,
        invalid=invalid,
    )


@generates("Adagrad", "Adam", "Momentum", domain="ai.onnx.preview.training")
def optimizer(draw):
    kinds = 4 if draw.op_type == "Adam" else 3
    shapes = [draw.shape(1, 2) for _ in range(draw.integer(1, 3))]
    # The only oracle gives these types whatever it is given.
    dtype = np.float32 if len(shapes) > 1 else np.float64
    attributes = {name: draw.choice([0.125, 0.75]) for name in sorted(draw.schema.attributes)}
    if "mode" in attributes:
        attributes["mode"] = draw.choice(["standard", "nesterov"])
    tensors = [finite(draw, shape, dtype) for _ in range(kinds - 1) for shape in shapes]
    return draw.node(
        np.array(0.1, dtype),
        np.array(draw.integer(0, 3)),
        *tensors,
        *(abs(finite(draw, shape, dtype)) for shape in shapes),
        **attributes,
        outputs=len(shapes) * (kinds - 1),
    )
