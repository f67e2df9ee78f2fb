"""ortcore's exceptions and warnings. docs/api.md says when each is raised."""

from ortcore.contract.errors import (
    CompileError,
    Declined,
    EngineError,
    EPFail,
    Fail,
    FallbackWarning,
    InvalidArgument,
    InvalidGraph,
    InvalidProtobuf,
    ModelLoaded,
    NeedsShapes,
    NoModel,
    NoSuchFile,
    NotImplemented,
    OrtcoreError,
    OrtcoreWarning,
    RuntimeException,
    StateLost,
    warn,
)
from ortcore.contract.text import printable

__all__ = [
    "CompileError", "Declined", "EPFail", "EngineError", "Fail", "FallbackWarning",
    "InvalidArgument", "InvalidGraph", "InvalidProtobuf", "ModelLoaded", "NeedsShapes", "NoModel",
    "NoSuchFile", "NotImplemented", "OrtcoreError", "OrtcoreWarning", "RuntimeException",
    "StateLost", "printable", "warn",
]  # fmt: skip
