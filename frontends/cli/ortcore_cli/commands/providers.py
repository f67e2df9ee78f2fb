"""`ortcore providers`."""

import argparse
from collections.abc import Iterator
from typing import Any

import ortcore.cluster
from ortcore.frontend import PLUGINS_VARIABLE, format_bytes, local_inventory
from ortcore_cli.output import show


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--address", help="list each node of this Ray cluster: HOST:PORT or auto")
    parser.add_argument("--options", action="store_true", help="list each provider's options")


def run(arguments: argparse.Namespace) -> None:
    if arguments.address:
        inventory = ortcore.cluster.inventory(arguments.address)
        lines = (line for n in inventory["nodes"] for line in _node_lines(n, arguments.options))
        show(arguments, inventory, lines)
    else:
        inventory = local_inventory()
        show(arguments, inventory, _provider_lines(inventory, arguments.options))


def _node_lines(node: dict[str, Any], with_options: bool) -> Iterator[str]:
    yield f"Node {node['name']} ({node['id']}) at {node['address']}"
    yield f"{node['cpus']} CPUs, {node['gpus']} GPUs"
    if "error" in node:
        yield f"It cannot be used: {node['error']}"
    else:
        sizes = (node[key] for key in ("memory_bytes", "free_memory_bytes", "weight_budget"))
        yield "Memory {}, free {}, weight budget {}".format(*map(format_bytes, sizes))
        yield f"{node['platform']}; {_text(node['versions'])}"
        yield from _provider_lines(node, with_options)
    yield ""


def _provider_lines(inventory: dict[str, Any], with_options: bool) -> Iterator[str]:
    for provider in inventory["providers"]:
        yield f"{provider['name']}: {'available' if provider['available'] else 'not available'}"
        lines = [provider["reason"], provider["note"]]
        lines += [f"{key}: {_text(value)}" for key, value in provider["details"].items()]
        if with_options:
            lines += [f"option {key} = {value!r}" for key, value in provider["options"].items()]
        yield from (f"    {line}" for line in lines if line)
    for plugin, reason in inventory["failed_plugins"].items():
        yield f"Plugin {plugin!r} {reason}"
    if inventory["disabled_plugins"]:
        yield f"Left out by {PLUGINS_VARIABLE}: {_text(inventory['disabled_plugins'])}"


def _text(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{key} ({item})" for key, item in value.items())
    return ", ".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
