"""Where ONNX Runtime raises one of Python's own exceptions, ours is that class too."""

from ortcore.contract import errors


class Misuse(errors.InvalidArgument, RuntimeError):
    """An option, an OrtValue or a binding was used wrongly."""


class BadProviders(errors.InvalidArgument, ValueError):
    """`providers` and `provider_options` do not fit together."""


class BoundRunFailed(errors.Fail, RuntimeError):
    """`run_with_iobinding` failed while computing."""


class Unsupported(errors.NotImplemented, NotImplementedError):
    """The method belongs to a part of ONNX Runtime that ortcore leaves out."""


class ModelLoadCanceled(errors.OrtcoreError):
    """`SessionOptions.set_load_cancellation_flag` stopped the load."""


class NotFound(errors.OrtcoreError):
    """Never raised; programs written for ONNX Runtime catch it."""


class ModelRequiresCompilation(errors.OrtcoreError):
    """Never raised; programs written for ONNX Runtime catch it."""


class DeviceReset(errors.OrtcoreError):
    """Never raised; programs written for ONNX Runtime catch it."""
