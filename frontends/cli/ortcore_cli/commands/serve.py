"""`ortcore serve`."""

import argparse
import dataclasses
import functools
import math
import os
import sys
from collections.abc import Mapping
from typing import Any

from ortcore.serve import ServerOptions, serve
from ortcore_cli.commands import arguments as shared
from ortcore_cli.output import format_table, show

TOKEN_VARIABLE = "ORTCORE_TOKEN"
_COUNTS = {
    "keep_versions": "of a model's newest versions, how many to serve",
    "max_batch_size": "rows that are joined into one call; 1 turns batching off",
    "concurrency": "calls of one model at a time",
    "max_queue": "requests that may wait for one model",
    "max_request_mib": "a request's size, also once decompressed",
    "max_connections": "for HTTP, and as many connections and calls for gRPC",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "models",
        nargs="+",
        metavar="MODEL",
        help="an .onnx file, NAME=FILE, or a folder laid out as NAME/VERSION/model.onnx",
    )
    shared.add_settings(parser)
    parser.add_argument("--quiet", action="store_true", help="log only the requests that fail")
    _add_network(parser)
    add = parser.add_argument_group("batching and limits").add_argument
    for name, meaning in _COUNTS.items():
        default = getattr(ServerOptions, name)
        text = f"{meaning} (default: {default or 'by the model'})"
        add(f"--{name.replace('_', '-')}", type=_positive, metavar="N", help=text)
    add(
        "--client-timeout",
        type=_seconds,
        metavar="SECONDS",
        help=f"for which a client may stall (default: {ServerOptions.client_timeout})",
    )
    add(
        "--inexact-batching",
        action="store_true",
        help="also batch on providers whose last digits may depend on the batch",
    )
    cluster = parser.add_argument_group("on a Ray cluster")
    cluster.add_argument("--address", help="HOST:PORT or auto; by default models run here")
    shared.add_cluster_limits(cluster)


def _add_network(parser: argparse.ArgumentParser) -> None:
    description = f"If {TOKEN_VARIABLE} is set, clients must send it as a bearer token."
    add = parser.add_argument_group("network", description).add_argument
    add("--host", help=f"the address to listen on (default: {ServerOptions.host})")
    for protocol, default in (("http", ServerOptions.http_port), ("grpc", ServerOptions.grpc_port)):
        text = f"0 takes a free one (default: {default})"
        add(f"--{protocol}-port", type=_port, metavar="PORT", help=text)
    add("--no-auth", action="store_true", help="let other machines in without a token")
    add(
        "--allow-host",
        action="append",
        metavar="NAME",
        help="a host name by which clients may reach a server that has no token",
    )
    add("--tls-cert", metavar="FILE", help="a certificate chain, as PEM")
    add("--tls-key", metavar="FILE", help="its private key, as PEM")


def _positive(text: str) -> int:
    if not 0 < shared.natural(text) < 2**20:
        raise argparse.ArgumentTypeError(f"{text} is not from 1 to {2**20 - 1}")
    return int(text)


def _port(text: str) -> int:
    if shared.natural(text) >= 2**16:
        raise argparse.ArgumentTypeError(f"{text} is not a port")
    return int(text)


def _seconds(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text} is not a time above 0")
    return float(text)


def run(arguments: argparse.Namespace) -> None:
    names = {field.name for field in dataclasses.fields(ServerOptions)} & vars(arguments).keys()
    options = ServerOptions(
        **shared.given(arguments, *names - {"providers"}),
        providers=shared.cluster_providers(arguments),
        session_options=shared.session_options(arguments),
        cluster_options=shared.cluster_limits(arguments),
        token=os.environ.get(TOKEN_VARIABLE, "").strip(),
    )
    serve(options, functools.partial(_announce, arguments))


def _announce(arguments: argparse.Namespace, facts: Mapping[str, Any]) -> None:
    rows = [
        (m["name"], m["version"], f"batching {m['batching']}" if "batching" in m else m["reason"])
        for m in facts["models"]
    ]
    where = f"Serving on {facts['http']}, and gRPC on {facts['grpc']}"
    show(arguments, facts, [format_table(("model", "version", "state"), rows), where])
    sys.stdout.flush()
