"""`ortcore providers`."""

import argparse
from typing import Any

import ortcore.cluster
from ortcore.frontend import PLUGINS_VARIABLE, format_bytes, local_inventory
from ortcore_cli.output import print_json, print_lines


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--address", help="list each node of this Ray cluster: HOST:PORT or auto")
    parser.add_argument("--options", action="store_true", help="list each provider's options")


def run(arguments: argparse.Namespace) -> int:
    inventory = (
        ortcore.cluster.inventory(arguments.address) if arguments.address else local_inventory()
    )
    if arguments.json:
        print_json(inventory)
    elif arguments.address:
        for node in inventory["nodes"]:
            _print_node(node, arguments)
    else:
        _print_providers(inventory, arguments)
    return 0


def _print_node(node: dict[str, Any], arguments: argparse.Namespace) -> None:
    print_lines(f"Node {node['name']} ({node['id']}) at {node['address']}")
    print_lines(f"{node['cpus']} CPUs, {node['gpus']} GPUs")
    if "error" in node:
        print_lines(f"It cannot be used: {node['error']}", "")
        return
    sizes = (node[key] for key in ("memory_bytes", "free_memory_bytes", "weight_budget"))
    print_lines("Memory {}, free {}, weight budget {}".format(*map(format_bytes, sizes)))
    print_lines(f"{node['platform']}; {_text(node['versions'])}")
    _print_providers(node, arguments)
    print_lines()


def _print_providers(inventory: dict[str, Any], arguments: argparse.Namespace) -> None:
    for provider in inventory["providers"]:
        print_lines(
            f"{provider['name']}: {'available' if provider['available'] else 'not available'}"
        )
        lines = [provider["reason"], provider["note"]]
        lines += [f"{key}: {_text(value)}" for key, value in provider["details"].items()]
        if arguments.options:
            lines += [f"option {key} = {value!r}" for key, value in provider["options"].items()]
        for line in filter(None, lines):
            print_lines(f"    {line}")
    for plugin, reason in inventory["failed_plugins"].items():
        print_lines(f"Plugin {plugin!r} {reason}")
    if inventory["disabled_plugins"]:
        print_lines(f"Left out by {PLUGINS_VARIABLE}: {_text(inventory['disabled_plugins'])}")


def _text(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{key} ({item})" for key, item in value.items())
    return ", ".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
