"""The `ortcore` command: choosing a subcommand, and reporting its warnings and errors."""

import argparse
import importlib.metadata
import json
import os
import sys
import warnings
from collections.abc import Sequence

from ortcore.errors import OrtcoreError, printable

TRACEBACK_VARIABLE = "ORTCORE_TRACEBACK"
_INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    argv = list(sys.argv[1:] if argv is None else argv)
    with warnings.catch_warnings():
        warnings.showwarning = _warn
        try:
            status = _run(argv)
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
            _report(error, as_json="--json" in argv)
            return 1


def _run(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser("ortcore", description="Run ONNX models across plugins.")
    version = importlib.metadata.version("ortcore")
    parser.add_argument("--version", action="version", version=version)
    chosen = argv[0] if argv else ""
    if chosen == "--version":  # Prints and exits, before the cost of importing pluggy.
        parser.parse_args([chosen])

    from ortcore_cli.commands import find_commands

    commands, problems = find_commands(chosen)
    if chosen not in commands:
        for problem in problems:
            _warn(problem)
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, command in commands.items():
        summary = command.summary.replace("%", "%%")  # argparse treats help as a format.
        subparser = subparsers.add_parser(name, help=summary, description=command.summary)
        if name == chosen:  # Only the chosen command pays for its imports.
            subparser.add_argument("--json", action="store_true", help="print the result as JSON")
            command.add_arguments(subparser)
    arguments = parser.parse_args(argv)
    return commands[chosen].run(arguments) or 0


def _warn(message: object, *_: object, **__: object) -> None:
    print("warning:", printable(message), file=sys.stderr)


def _report(error: Exception, as_json: bool) -> None:
    message = str(error)
    if not isinstance(error, OrtcoreError | OSError | ImportError):
        message = f"{type(error).__name__}: {message} ({TRACEBACK_VARIABLE}=1 shows where)"
    print("ortcore: error:", printable(message), file=sys.stderr)
    if as_json:
        print(json.dumps({"error": message, "type": type(error).__name__}))
