"""The arguments that commands share."""

import argparse
import os
import re
from collections.abc import Sequence
from typing import Any

import ortcore
from ortcore.frontend import (
    PROVIDERS_VARIABLE,
    STRICT_ENTRY,
    Array,
    Port,
    Settings,
    load,
    parse_providers,
    requests_from,
)
from ortcore_cli.tools.inputs import random_inputs, read_inputs, resolve_sizes
from ortcore_cli.tools.setup import Setup

_CLUSTER_COUNTS = {
    "--cpus-per-node": "by default, all that are free",
    "--cpus-per-actor": "by default, all of a node's",
    "--max-replicas": "by default, as many as fit",
}


def add_session(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="an .onnx file")
    add_settings(parser)


def add_settings(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--providers",
        default=os.environ.get(PROVIDERS_VARIABLE, ""),
        help="comma-separated names, or a JSON list of names and [name, options] pairs",
    )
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


def add_cluster_limits(parser: argparse._ActionsContainer) -> None:
    for flag, meaning in _CLUSTER_COUNTS.items():
        parser.add_argument(flag, type=natural, metavar="N", help=meaning)
    parser.add_argument(
        "--timeout",
        type=float,
        dest="run_timeout",
        metavar="SECONDS",
        help="after which a worker that has not answered a batch counts as dead",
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


def config(arguments: argparse.Namespace) -> dict[str, str]:
    return dict(arguments.config) | ({STRICT_ENTRY: "1"} if arguments.strict else {})


def session_options(arguments: argparse.Namespace) -> "ortcore.SessionOptions":
    options = ortcore.SessionOptions()
    options.intra_op_num_threads = arguments.threads
    for key, value in config(arguments).items():
        options.add_session_config_entry(key, value)
    return options


def given(arguments: argparse.Namespace, *names: str) -> dict[str, Any]:
    """The arguments that the user set. The others keep the library's defaults."""
    return {name: value for name in names if (value := getattr(arguments, name)) is not None}


def setup(arguments: argparse.Namespace) -> Setup:
    requests = requests_from(parse_providers(arguments.providers), environment=False)
    return Setup(load(arguments.model), requests, Settings(config(arguments), arguments.threads))


def with_fixed_shapes(arguments: argparse.Namespace, setup: Setup) -> Setup:
    """Apply --shape to the model itself, not only to a feed."""
    if not arguments.shape:
        return setup
    shapes, dimensions = resolve_sizes(setup.model.inputs, dict(arguments.shape))
    return setup.with_settings(shapes=shapes, dimensions=dimensions)


def cluster_providers(arguments: argparse.Namespace) -> list[Any]:
    """The cluster would let the environment's list win, but here that is only the default."""
    os.environ.pop(PROVIDERS_VARIABLE, None)
    return parse_providers(arguments.providers)


def cluster_limits(arguments: argparse.Namespace) -> dict[str, Any]:
    """The arguments of `ClusterOptions`."""
    return given(arguments, "cpus_per_node", "cpus_per_actor", "max_replicas", "run_timeout")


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
