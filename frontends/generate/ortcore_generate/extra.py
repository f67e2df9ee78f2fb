"""The packages of the `text` extra, which only generation needs."""

import importlib.util

from ortcore.errors import Fail

_PACKAGES = "tokenizers", "jinja2"


class MissingExtra(Fail, ImportError):
    """The `text` extra is not installed."""


def require_extra() -> None:
    if missing := [package for package in _PACKAGES if not importlib.util.find_spec(package)]:
        raise MissingExtra(
            f"Generating text needs {' and '.join(missing)}. Install the `text` extra: "
            'pip install ".[text]" in a checkout of ortcore.'
        )
