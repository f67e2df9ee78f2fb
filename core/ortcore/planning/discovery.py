"""Finding the installed plugins. One that is broken is recorded, and breaks nothing else."""

import functools
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Protocol

import pluggy

from ortcore.contract import hooks
from ortcore.contract.errors import EPFail, warn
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
    # Each plugin that loaded, by name. Frontends call hooks of their own on these.
    loaded: dict[str, object] = field(default_factory=dict)
    # Why each plugin that did not load failed, and the cure.
    failures: dict[str, str] = field(default_factory=dict)
    # Installed plugins that ORTCORE_PLUGINS leaves out.
    disabled: list[str] = field(default_factory=list)

    @functools.cached_property
    def operators(self) -> dict[tuple[str, str], Operator]:
        """Asked for apart from the providers, since listing those must not import ONNX."""
        found: dict[tuple[str, str], Operator] = {}
        for name, plugin in self.loaded.items():
            try:
                defined = [as_operator(d) for d in _results("ortcore_operators", plugin)]
            except Exception as error:
                self.failures[name] = f"failed to define its operators: {error!r}."
                warn(f"The plugin {name!r} {self.failures[name]}")
            else:
                found = {(o.domain, o.op_type): o for o in defined} | found
        return found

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
        others = [kind.name for kind in self.providers.values() if name in kind.alternative_to]
        parts += [f"for the same hardware, ask for {other}" for other in others]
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
    import importlib.metadata

    wanted = None if allowed is None else {name.strip().lower() for name in allowed.split(",")}
    entries = {e.name: e for e in importlib.metadata.entry_points(group=hooks.ENTRY_POINT_GROUP)}
    found = Catalog()
    # Pluggy's own loader stops at the first failure, so entry points are loaded one at a time.
    for name in sorted({*entries, *_registered}, key=lambda n: (n != _ALWAYS_LOADED, n)):
        if wanted is not None and name.lower() not in {*wanted, _ALWAYS_LOADED}:
            found.disabled.append(name)
            continue
        try:
            _add(found, name, _registered[name] if name in _registered else entries[name].load())
        except (Exception, SystemExit) as error:
            source = entries[name].dist if name in entries else None
            cure = f"Upgrade or uninstall {source.name}, or leave" if source else "Leave"
            found.failures[name] = (
                f"failed to load with {type(error).__name__}: {error}. "
                f"{cure} it out of {PLUGINS_VARIABLE}."
            )
    return found


def _results(hook: str, plugin: object) -> list[Any]:
    manager = pluggy.PluginManager(hooks.ENTRY_POINT_GROUP)
    manager.add_hookspecs(hooks)
    manager.register(plugin)
    return [item for items in getattr(manager.hook, hook)() for item in items]


def _add(found: Catalog, name: str, plugin: object) -> None:
    providers = {kind.name: kind for kind in _results("ortcore_providers", plugin)}
    for provider in providers.values():
        if provider.contract_version != CONTRACT_VERSION:
            raise ValueError(
                f"{provider.name} is written for version {provider.contract_version} of the "
                f"plugin contract, and this ortcore has version {CONTRACT_VERSION}"
            )
        if provider.name in found.providers:
            raise ValueError(f"plugin {found.plugins[provider.name]!r} has {provider.name} too")
    found.loaded[name] = plugin
    found.providers.update(providers)
    found.plugins.update(dict.fromkeys(providers, name))
