"""The hook `ortcore_commands`, and the built-in commands, which arrive through it too."""

import importlib
import re
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterable
from typing import NamedTuple, Protocol

import pluggy

from ortcore.frontend import catalog, hookimpl, import_onnx_ir


class Command(Protocol):
    """What `ortcore_commands` gives for each command. Any object with these members will do."""

    @property
    def name(self) -> str: ...

    @property
    def summary(self) -> str: ...

    def add_arguments(self, parser: ArgumentParser) -> None:
        """Called only for the chosen command. The parser already has `--json`."""

    def run(self, arguments: Namespace) -> int | None:
        """Print the result, as JSON if `arguments.json`, and return any exit status."""


class _BuiltIn(NamedTuple):
    """Its module, of the same name, is imported only when the command is chosen."""

    name: str
    summary: str

    def add_arguments(self, parser: ArgumentParser) -> None:
        import_onnx_ir()
        importlib.import_module(f"{__name__}.{self.name}").add_arguments(parser)

    def run(self, arguments: Namespace) -> int | None:
        return importlib.import_module(f"{__name__}.{self.name}").run(arguments)


@hookimpl
def ortcore_commands() -> Iterable[Command]:
    return [
        _BuiltIn("providers", "list the providers here or on a cluster, and why any is missing"),
        _BuiltIn("run", "run a model once"),
        _BuiltIn("explain", "show which provider takes each node, and why others do not"),
        _BuiltIn("bench", "time a model, beside ONNX Runtime if that is installed"),
        _BuiltIn("tune", "find the fastest providers and options within an error that you allow"),
        _BuiltIn("check", "find the first node at which providers diverge from the exact run"),
        _BuiltIn("compile", "save a model's compiled form, which opens without compiling"),
        _BuiltIn("quantize", "write a smaller model, with weights of 8 or 4 bits"),
        _BuiltIn("generate", "stream a chat model's answer, computed here or on a cluster"),
        _BuiltIn("cache", "show the cache's place and size, or clear it"),
        _BuiltIn("job", "run a model over a data set, on a Ray cluster"),
        _BuiltIn("serve", "serve models over HTTP and gRPC, by the Open Inference Protocol"),
    ]


def find_commands(chosen: str) -> tuple[dict[str, Command], list[str]]:
    """The commands by name, and why any is missing. Plugins load only if `chosen` needs them."""
    commands = {command.name: command for command in _offered_by(sys.modules[__name__])}
    if chosen in commands:
        return commands, []
    problems = [f"Plugin {name!r} {reason}" for name, reason in catalog().failures.items()]
    for name, plugin in catalog().loaded.items():
        try:
            offered = _offered_by(plugin)
        except (Exception, SystemExit) as error:
            problems.append(f"Plugin {name!r} failed to list its commands: {error!r}.")
            continue
        for command in offered:
            if fault := _fault(command, commands):
                problems.append(f"Plugin {name!r} has a command that is left out: {fault}.")
            else:
                commands[command.name] = command
    return commands, problems


def _offered_by(plugin: object) -> list[Command]:
    """Each plugin is asked alone, so that one that raises hides no other's commands."""
    manager = pluggy.PluginManager(hookimpl.project_name)
    manager.register(plugin)
    hook = getattr(manager.hook, "ortcore_commands", list)
    return [command for commands in hook() for command in commands]


def _fault(command: Command, taken: Iterable[str]) -> str | None:
    name, summary = getattr(command, "name", None), getattr(command, "summary", None)
    if not isinstance(name, str) or not re.fullmatch(r"\w[\w-]*", name):
        return f"its name is {name!r}, but must be one word"
    methods = (getattr(command, method, None) for method in ("add_arguments", "run"))
    if not isinstance(summary, str) or not all(map(callable, methods)):
        return f"{name!r} needs a `summary`, `add_arguments` and `run`"
    return f"there is a command {name!r} already" if name in taken else None
