"""Finding coremltools, and using it without noise."""

import contextlib
import functools
import importlib
import importlib.util
import logging
import platform
import threading
import warnings
from collections.abc import Iterator
from typing import Any

# The programs use the operators of iOS 17, which came to the Mac with this version.
OLDEST_MACOS = 14

# The builder keeps the function under construction, and its names, in globals.
_lock = threading.RLock()


def is_installed() -> bool:
    return importlib.util.find_spec("coremltools") is not None


def macos_version() -> int | None:
    """The major version, or None on another system."""
    release = platform.mac_ver()[0]
    return int(release.split(".")[0]) if release else None


@contextlib.contextmanager
def _quiet(modules: str) -> Iterator[None]:
    logger = logging.getLogger("coremltools")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module=modules)
            yield
    finally:
        logger.setLevel(level)


@functools.cache
def coremltools() -> Any:
    # It imports every framework that it finds, and complains of their versions.
    with _lock, _quiet(".*"):
        return importlib.import_module("coremltools")


def mil() -> Any:
    return coremltools().converters.mil.mil


def target() -> Any:
    return coremltools().target.iOS17


def can_write_weights() -> bool:
    """A source install of coremltools imports, but lacks its native parts."""
    return coremltools().converters.mil.backend.mil.load.BlobWriter is not None


@contextlib.contextmanager
def exclusive() -> Iterator[None]:
    """Hold this to build or convert a program."""
    pipelines = coremltools().converters.mil.mil.passes.pass_pipeline
    with _lock, _quiet("coremltools|numpy|sympy|tempfile"):
        # TQDM_DISABLE is read once, at import, and would hide the user's own bars too.
        progress_bar, pipelines.tqdm = pipelines.tqdm, lambda passes, **_: passes
        try:
            yield
        finally:
            pipelines.tqdm = progress_bar


def brief(error: BaseException) -> str:
    return f"{' '.join(str(error).split()):.300}" or type(error).__name__
