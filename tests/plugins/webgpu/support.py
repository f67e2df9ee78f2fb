from ortcore.testing import make_model, open_session, run_model
from tests.plugins.cuda.support import NUMPY, assert_near, wide

WEBGPU = "WebGpuExecutionProvider"
LEVELS = "device", "baseline"


def provider(level="device", **options):
    return WEBGPU, {"allow_software_adapter": True, "feature_level": level, **options}


def open_strictly(model, level="device", **options):
    return open_session(model, [provider(level, **options)], strict=True)


def session_for(nodes, feed, outputs=None, constants=None, *, opset=23, **options):
    """A strict session whose inputs have the feed's types and ranks, but no fixed sizes."""
    inputs = {name: (array.dtype, [None] * array.ndim) for name, array in feed.items()}
    return open_strictly(make_model(nodes, inputs, outputs, constants, opset=opset), **options)


def run(nodes, feed, outputs=None, constants=None, **options):
    return session_for(nodes, feed, outputs, constants, **options).run(None, feed)


def check(nodes, feed, outputs=None, constants=None, *, tolerance=None, **options):
    """Against the NumPy provider, which gets the floats as float64."""
    actual = run(nodes, feed, outputs, constants, **options)
    feed, constants = (
        {name: _widened(x) for name, x in arrays.items()} for arrays in (feed, constants or {})
    )
    expected = run_model(make_model(nodes, feed, outputs, constants, opset=23), feed, [NUMPY])
    for y, want in zip(actual, expected, strict=True):
        if y.dtype.kind in "iub":
            assert y.dtype == want.dtype and y.tolist() == want.tolist()
        else:
            assert_near(y, want, y.dtype, tolerance)


def _widened(x):
    return wide(x)[0] if hasattr(x, "dtype") and x.dtype.kind not in "iub" else x
