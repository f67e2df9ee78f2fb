"""Exceptions and warnings. The public exceptions have ONNX Runtime's names."""

import contextlib
import contextvars
import sys
import warnings
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import Any

from ortcore.contract.text import escape_causes, printable


class OrtcoreError(Exception):
    """Base of every error that ortcore raises on purpose."""

    def __str__(self) -> str:
        return printable(super().__str__())


class Fail(OrtcoreError):
    """A run or a load failed for a reason that has no class of its own."""


class StateLost(Fail):
    """The cluster node that kept part of a `stateful` sequence is gone. A new sequence can run."""


class InvalidArgument(OrtcoreError):
    """An input, an output name or an option is wrong."""


class NoSuchFile(OrtcoreError):
    """The model, or a file that it refers to, does not exist."""


class InvalidProtobuf(OrtcoreError):
    """The bytes are not an ONNX model."""


class InvalidGraph(OrtcoreError):
    """The model parses but breaks ONNX's rules."""


class NotImplemented(OrtcoreError):
    """The model is valid, but no provider can run one of its nodes."""


class EPFail(OrtcoreError):
    """A provider could not start, or its device failed."""


class RuntimeException(OrtcoreError):
    """A kernel failed unexpectedly."""


class NoModel(OrtcoreError):
    """Never raised; programs written for ONNX Runtime catch it."""


class EngineError(OrtcoreError):
    """Never raised; programs written for ONNX Runtime catch it."""


class ModelLoaded(OrtcoreError):
    """Never raised; programs written for ONNX Runtime catch it."""


class CompileError(OrtcoreError):
    """Raised by `Provider.compile`: later providers get the partition.

    If `nodes` (of the partition's graph, as it was handed over) names the culprits, only they
    move, and the provider is asked to compile the rest again.
    """

    def __init__(self, reason: str, nodes: Iterable[Any] = ()) -> None:
        super().__init__(reason)
        self.nodes = tuple(nodes)


class NeedsShapes(CompileError):
    """Raised by `Provider.compile`: this one partition is treated as with `Needs.SHAPES`.

    Where a call would reveal nothing more, it is an ordinary `CompileError`.
    """


class Declined(OrtcoreError):
    """Raised by an executable: later providers run this one call.

    It is also the way to report bad input, such as an index out of range: the last provider
    then meets the same fault and raises an error that names the node.
    """


class OrtcoreWarning(UserWarning):
    """Base of ortcore's warnings."""


class FallbackWarning(OrtcoreWarning):
    """Work ran somewhere other than where it was asked for."""


# Python raises these for faulty code. ValueError is left out: it also reports bad attributes.
_BUGS = (
    *(TypeError, LookupError, AttributeError, NameError, AssertionError),
    *(ZeroDivisionError, RecursionError, RuntimeException),
)


def bug_behind(error: BaseException | None) -> BaseException | None:
    """The programming error that `error` is or wraps, even through `raise ... from None`."""
    while error is not None and not isinstance(error, _BUGS):
        error = error.__cause__ or error.__context__
    escape_causes(error)
    return error


_fallbacks_ignored = contextvars.ContextVar("fallbacks_ignored", default=False)


@contextlib.contextmanager
def fallbacks_ignored() -> Iterator[None]:
    """Silence FallbackWarning in this thread. `warnings.catch_warnings` would do so in all."""
    token = _fallbacks_ignored.set(True)
    try:
        yield
    finally:
        _fallbacks_ignored.reset(token)


def warn(
    message: str, category: type[Warning] = OrtcoreWarning, *, cause: BaseException | None = None
) -> None:
    """Warn, blaming the caller's line rather than one inside ortcore or a plugin."""
    if category is FallbackWarning and _fallbacks_ignored.get():
        return
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame and frame.f_globals.get("__name__", "").startswith("ortcore"):
        frame, level = frame.f_back, level + 1
    warning = category(printable(message))
    warning.__cause__ = cause
    warnings.warn(warning, stacklevel=level)
