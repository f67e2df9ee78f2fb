"""Where ONNX Runtime keeps its exception classes, beside most of its other names."""

from ortcore.api import *  # noqa: F403
from ortcore.api.alias.weight_quantizers import *  # noqa: F403
from ortcore.errors import NotImplemented as NotImplemented
