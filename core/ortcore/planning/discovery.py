"""Finding the installed plugins. One that is broken is recorded, and breaks nothing else."""

import functools
import importlib.metadata
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import pluggy

from ortcore.contract import hooks
from ortcore.contract.errors import EPFail
from ortcore.contract.operators import Operator, as_operator
from ortcore.contract.provider import CONTRACT_VERSION, Provider
from ortcore.runtime.forks import why_lost

PLUGINS_VARIABLE = "ORTCORE_PLUGINS"
_ALWAYS_LOADED = "numpy"

_registered: dict[str, object] = {}


class LastResort(Protocol):
    """What the core asks of the provider that runs everything: `KernelProvider` has it."""

    def knows(self, domain: str, op_type: str) -> bool: ...

    def bind(self, node: Any) -> Callable[..., Any]: ...

    def add_operators(self, operators: Iterable[Operator]) -> None: ...


@dataclass
class Catalog:
    providers: dict[str, type[Provider]] = field(default_factory=dict)
    # The plugin that each provider came from.
    plugins: dict[str, str] = field(default_factory=dict)
    operators: dict[tuple[str, str], Operator] = field(default_factory=dict)
    # Each plugin that loaded, by name. Frontends call hooks of their own on these.
    loaded: dict[str, object] = field(default_factory=dict)
    # Why each plugin that did not load failed, and the cure.
    failures: dict[str, str] = field(default_factory=dict)
    # Installed plugins that ORTCORE_PLUGINS leaves out.
    disabled: list[str] = field(default_factory=list)

    def start_last_resort(self) -> Provider:
        return self.last_resort(self.last_resort.Options())

    @property
    def last_resort(self) -> type[Provider]:
        for provider in self.providers.values():
            if provider.last_resort and hasattr(provider, "add_operators"):
                return provider
        reason = self.failures.get(_ALWAYS_LOADED, "it is not installed; reinstall ortcore")
        raise EPFail(
            f"The {_ALWAYS_LOADED} plugin, which every session needs, is missing: {reason}"
        )

    def why_missing(self, name: str) -> str:
        """For a provider name that is not in the catalog."""
        parts = [f"no installed plugin offers it (they offer {', '.join(self.providers)})"]
        if self.disabled:
            parts.append(f"{PLUGINS_VARIABLE} leaves out the plugins {', '.join(self.disabled)}")
        parts += [f"plugin {plugin!r} {reason}" for plugin, reason in self.failures.items()]
        return "; ".join(parts)


def catalog() -> Catalog:
    return _discover(os.environ.get(PLUGINS_VARIABLE))


def register_plugin(name: str, plugin: object) -> None:
    """Add a module or object with hook implementations, as if it had been installed."""
    _registered[name] = plugin
    _discover.cache_clear()


def unregister_plugin(name: str) -> None:
    del _registered[name]
    _discover.cache_clear()


def has_registered_plugins() -> bool:
    return bool(_registered)


def why_unavailable(provider: type[Provider], *, compile_only: bool = False) -> str | None:
    if reason := why_lost(provider):
        return reason
    try:
        return provider.cannot_compile() if compile_only else provider.unavailable()
    except Exception as error:
        return f"its availability check failed with {type(error).__name__}: {error}"


@functools.cache
def _discover(allowed: str | None) -> Catalog:
    wanted = None if allowed is None else {name.strip().lower() for name in allowed.split(",")}
    manager = pluggy.PluginManager(hooks.ENTRY_POINT_GROUP)
    manager.add_hookspecs(hooks)
    entries = {e.name: e for e in importlib.metadata.entry_points(group=hooks.ENTRY_POINT_GROUP)}
    found = Catalog()
    # Pluggy's own loader stops at the first failure, so entry points are loaded one at a time.
    for name in sorted({*entries, *_registered}, key=lambda n: (n != _ALWAYS_LOADED, n)):
        if wanted is not None and name.lower() not in {*wanted, _ALWAYS_LOADED}:
            found.disabled.append(name)
            continue
        try:
            manager.register(
                _registered[name] if name in _registered else entries[name].load(), name
            )
            _add(found, name, manager)
        except (Exception, SystemExit) as error:
            source = entries[name].dist if name in entries else None
            cure = f"Upgrade or uninstall {source.name}, or leave" if source else "Leave"
            found.failures[name] = (
                f"failed to load with {type(error).__name__}: {error}. "
                f"{cure} it out of {PLUGINS_VARIABLE}."
            )
    return found


def _add(found: Catalog, name: str, manager: pluggy.PluginManager) -> None:
    others = [plugin for other, plugin in manager.list_name_plugin() if other != name]

    def results(hook: str) -> list[Any]:
        return [item for items in manager.subset_hook_caller(hook, others)() for item in items]

    providers: Mapping[str, type[Provider]] = {p.name: p for p in results("ortcore_providers")}
    operators = [as_operator(definition) for definition in results("ortcore_operators")]
    for provider in providers.values():
        if provider.contract_version != CONTRACT_VERSION:
            raise ValueError(
                f"{provider.name} is written for version {provider.contract_version} of the "
                f"plugin contract, and this ortcore has version {CONTRACT_VERSION}"
            )
        if provider.name in found.providers:
            raise ValueError(f"plugin {found.plugins[provider.name]!r} has {provider.name} too")
    found.operators = {(o.domain, o.op_type): o for o in operators} | found.operators
    found.loaded[name] = manager.get_plugin(name)
    found.providers.update(providers)
    found.plugins.update(dict.fromkeys(providers, name))
