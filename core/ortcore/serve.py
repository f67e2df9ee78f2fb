"""The server behind `ortcore serve`. Needs the `serve` extra. It is not public API."""

import importlib.util

from ortcore.errors import Fail
from ortcore_serve.options import ServerOptions as ServerOptions
from ortcore_serve.options import Started as Started

_EXTRA = ("uvicorn", "httptools", "starlette", "grpc", "orjson", "prometheus_client")


def serve(options: ServerOptions, on_start: Started) -> None:
    """Serve until SIGTERM or Ctrl-C. Call it on the main thread."""
    if missing := [package for package in _EXTRA if not importlib.util.find_spec(package)]:
        raise Fail(
            f"The server needs {', '.join(missing)}. Install the `serve` extra: "
            'pip install ".[serve]" in a checkout of ortcore.'
        )
    from ortcore_serve.server import run

    run(options, on_start)
