"""The arguments that commands share."""

import argparse
import os
import re
from collections.abc import Sequence
from typing import Any

from ortcore.frontend import (
    PROVIDERS_VARIABLE,
    STRICT_ENTRY,
    Array,
    Port,
    ProviderRequest,
    Settings,
    parse_providers,
    requests_from,
)
from ortcore_cli.tools.inputs import random_inputs, read_inputs


def add_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="an .onnx file")
    parser.add_argument(
        "--providers",
        default=os.environ.get(PROVIDERS_VARIABLE, ""),
        help="comma-separated names, or a JSON list of names and [name, options] pairs",
    )


def add_session(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--strict", action="store_true", help="allow no fallback to the CPU")
    parser.add_argument("--threads", type=natural, default=0, help="threads within an operator")
    parser.add_argument(
        "--config",
        type=_entry,
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="a session config entry",
    )


def add_shapes(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--shape",
        type=_shape,
        action="extend",
        nargs="+",
        default=[],
        metavar="NAME=1x128",
        help="an input's shape, or a named dimension's size",
    )


def add_inputs(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--input",
        "--inputs",
        action="extend",
        nargs="+",
        default=[],
        metavar="[NAME=]FILE",
        help="an .npz file of inputs, or an .npy file for one; inputs not given are random",
    )
    add_shapes(parser)
    parser.add_argument("--seed", type=natural, default=0, help="for random inputs")


def providers(arguments: argparse.Namespace) -> list[Any]:
    return parse_providers(arguments.providers)


def requests(arguments: argparse.Namespace) -> list[ProviderRequest]:
    return requests_from(providers(arguments), environment=False)


def settings(arguments: argparse.Namespace, **more: Any) -> Settings:
    config = dict(arguments.config) | ({STRICT_ENTRY: "1"} if arguments.strict else {})
    return Settings(config, arguments.threads, **more)


def feed(arguments: argparse.Namespace, ports: Sequence[Port]) -> dict[str, Array]:
    known = read_inputs(arguments.input, ports)
    return random_inputs(ports, dict(arguments.shape), known, arguments.seed)


def feeds(arguments: argparse.Namespace, ports: Sequence[Port]) -> list[dict[str, Array]]:
    """Several samples where each file has every input, else the one feed."""
    if len(arguments.input) > 1:
        samples = [read_inputs([spec], ports) for spec in arguments.input]
        if all(port.name in sample for sample in samples for port in ports):
            return samples
    return [feed(arguments, ports)]


def natural(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number")
    return int(text)


def _entry(text: str) -> tuple[str, str]:
    key, found, value = text.partition("=")
    if not found:
        raise argparse.ArgumentTypeError(f"{text!r} is not KEY=VALUE")
    return key, value


def _shape(text: str) -> tuple[str, tuple[int, ...]]:
    match = re.fullmatch(r"(.+)[=:]\[?((?:\d+[x,] ?)*\d*)\]?", text, re.DOTALL)
    if not match:
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=SHAPE, such as input_ids=1x128")
    return match[1], tuple(map(int, re.findall(r"\d+", match[2])))
