"""ortcore: a Python runtime for ONNX models, with hardware plugins."""

from ortcore.api.options import SessionOptions
from ortcore.api.session import InferenceSession
from ortcore.lineup import available_providers as get_available_providers

__all__ = ["InferenceSession", "SessionOptions", "get_available_providers"]
