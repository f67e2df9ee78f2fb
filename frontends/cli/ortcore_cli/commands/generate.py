"""`ortcore generate`."""

import argparse
import contextlib
import re
import sys
from collections.abc import Iterable
from typing import Any, TextIO

import ortcore
from ortcore.errors import printable, warn
from ortcore_cli.commands import arguments as shared
from ortcore_cli.output import show

# Control characters but the tab and the line break, and those that reverse the text's direction.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
# `ortcore.generate` takes these under the same names.
_PASSED_ON = "max_tokens", "temperature", "top_k", "top_p", "seed", "raw", "address"
_REPORTED = "text", "tokens", "tokens_per_second", "finish_reason", "prompt_seconds"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", metavar="FOLDER", help="a chat model's folder, or an .onnx file in one")
    add("--prompt", required=True, metavar="TEXT", help="what the user says; - reads it from stdin")
    form = parser.add_mutually_exclusive_group().add_argument
    form("--system", metavar="TEXT", help="a system message")
    form("--raw", action="store_true", help="continue the prompt, without the chat template")
    add("--max-tokens", type=shared.natural, metavar="N", help="by default 1024")
    add("--temperature", type=float, metavar="T", help="by default 0, for the likeliest token")
    add("--top-k", type=shared.natural, metavar="K", help="sample from the K likeliest tokens")
    add("--top-p", type=float, metavar="P", help="sample from the likeliest that add up to P")
    add("--seed", type=shared.natural, metavar="N", help="for sampling; by default a fresh one")
    add("--address", help="of a Ray cluster to run on: HOST:PORT or auto")
    shared.add_settings(parser)


def run(arguments: argparse.Namespace) -> None:
    output = sys.stdout
    # Ray prints its news of dead nodes to the standard output, which is for the text.
    with contextlib.redirect_stdout(sys.stderr), _start(arguments) as generation:
        if arguments.json:
            list(generation)
        else:
            _stream(generation, output)
    if generation.finish_reason == "max_tokens" and arguments.max_tokens is None:
        warn(f"The text is cut off at {len(generation.tokens)} tokens. Raise --max-tokens.")
    if arguments.json:
        show(arguments, {name: getattr(generation, name) for name in _REPORTED}, ())


def _start(arguments: argparse.Namespace) -> Any:
    prompt: Any = sys.stdin.read() if arguments.prompt == "-" else arguments.prompt
    if arguments.system is not None:
        turns = ("system", arguments.system), ("user", prompt)
        prompt = [{"role": role, "content": content} for role, content in turns]
    return ortcore.generate(
        arguments.folder,
        prompt,
        providers=shared.cluster_providers(arguments),
        sess_options=shared.session_options(arguments),
        **shared.given(arguments, *_PASSED_ON),
    )


def _stream(pieces: Iterable[str], output: TextIO) -> None:
    """The model's text must not move the cursor, nor fail where the terminal lacks a character."""
    encoding = output.encoding or "utf-8"
    try:
        for piece in pieces:
            text = _CONTROLS.sub(lambda match: printable(match[0]), piece)
            output.write(text.encode(encoding, "backslashreplace").decode(encoding))
            output.flush()
    finally:
        print(file=output, flush=True)
