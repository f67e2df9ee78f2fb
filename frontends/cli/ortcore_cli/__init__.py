"""The `ortcore` command. Each subcommand is a module with `add_arguments` and `run`."""

import argparse
import importlib
import importlib.metadata
import json
import os
import sys
import warnings
from collections.abc import Sequence

from ortcore.errors import OrtcoreError
from ortcore.frontend import printable

COMMANDS = {
    "providers": "list the providers here or on a cluster, and why any is missing",
    "run": "run a model once",
    "explain": "show which provider takes each node, and why others do not",
    "bench": "time a model, beside ONNX Runtime if that is installed",
    "tune": "find the fastest providers and options within an error that you allow",
    "check": "find the first node at which providers diverge from the exact run",
    "compile": "save a model's compiled form, which opens without compiling",
    "job": "run a model over a data set, on a Ray cluster",
}
TRACEBACK_VARIABLE = "ORTCORE_TRACEBACK"
_INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    argv = list(sys.argv[1:] if argv is None else argv)
    arguments = _parser(argv).parse_args(argv)
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: print(
            "warning:", printable(message), file=sys.stderr
        )
        try:
            status: int = arguments.run(arguments)
            sys.stdout.flush()
            return status
        except KeyboardInterrupt:
            print("ortcore: interrupted", file=sys.stderr)
            return _INTERRUPTED
        except BrokenPipeError:
            # Python would report the closed pipe again when it flushes at exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 1
        except Exception as error:
            if os.environ.get(TRACEBACK_VARIABLE):
                raise
            _report(error, arguments.json)
            return 1


def _parser(argv: Sequence[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("ortcore", description="Run ONNX models across plugins.")
    parser.add_argument(
        "--version", action="version", version=importlib.metadata.version("ortcore")
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        if name in argv[:1]:  # Only the chosen command's imports are paid for.
            module = importlib.import_module(f"{__name__}.{name}")
            module.add_arguments(command)
            command.add_argument("--json", action="store_true", help="print the result as JSON")
            command.set_defaults(run=module.run)
    return parser


def _report(error: Exception, as_json: bool) -> None:
    message = str(error)
    if not isinstance(error, OrtcoreError | OSError | ImportError):
        message = f"{type(error).__name__}: {message} ({TRACEBACK_VARIABLE}=1 shows where)"
    print("ortcore: error:", printable(message), file=sys.stderr)
    if as_json:
        print(json.dumps({"error": message, "type": type(error).__name__}))
