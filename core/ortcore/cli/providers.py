"""`ortcore providers`."""

import argparse
from typing import Any

from ortcore.cli.output import print_json
from ortcore.discovery import PLUGINS_VARIABLE
from ortcore.tools.inventory import local_inventory


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--options", action="store_true", help="list each provider's options")


def run(arguments: argparse.Namespace) -> int:
    inventory = local_inventory()
    if arguments.json:
        print_json(inventory)
        return 0
    for provider in inventory["providers"]:
        print(f"{provider['name']}: {'available' if provider['available'] else 'not available'}")
        lines = [provider["reason"], provider["note"]]
        lines += [f"{key}: {_text(value)}" for key, value in provider["details"].items()]
        if arguments.options:
            lines += [f"option {key} = {value!r}" for key, value in provider["options"].items()]
        for line in filter(None, lines):
            print(f"    {line}")
    for plugin, reason in inventory["failed_plugins"].items():
        print(f"Plugin {plugin!r} {reason}")
    if inventory["disabled_plugins"]:
        print(f"Left out by {PLUGINS_VARIABLE}: {_text(inventory['disabled_plugins'])}")
    return 0


def _text(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{key} ({item})" for key, item in value.items())
    return ", ".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
